"""`train`: building a run from its config, and driving it to its summary."""
