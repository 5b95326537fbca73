"""The work of the commands around a run: check, evaluate, export and compare."""
