"""The typed config, and how files and overrides become one."""
