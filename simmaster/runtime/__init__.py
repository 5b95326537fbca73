"""A run's life, from its config to its summary."""
