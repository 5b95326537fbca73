"""The replay buffer, and sampling from it: n-step rows, sequences, priorities and hindsight. It needs no torch."""
