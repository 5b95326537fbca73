"""The `simmaster` command line: its arguments, its commands and what they print."""
