"""The typed config: its keys, and how YAML files and overrides are loaded and checked."""
