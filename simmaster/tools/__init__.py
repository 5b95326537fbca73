"""The implementations of `simmaster check`, `eval`, `export` and `compare`."""
