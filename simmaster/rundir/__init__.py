"""The run folder: its lock, logs and checkpoints, and resuming or reopening it."""
