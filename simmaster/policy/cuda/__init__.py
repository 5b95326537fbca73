"""Faster ways to run a policy on a GPU: pinned transfers and CUDA graphs."""
