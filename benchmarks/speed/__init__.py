"""The suites of `throughput.py`, and what they share."""
