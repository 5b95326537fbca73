"""Comparing runs over seeds and tasks: intervals, tables and figures. It needs no torch."""
