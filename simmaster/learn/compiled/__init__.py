"""Compiling an objective with torch's own compiler, in a child process, for CPU learners."""
