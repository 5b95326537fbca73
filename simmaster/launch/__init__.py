"""Process utilities: starting, calling and restarting children, CPU and RAM limits, and `torchrun` ranks."""
