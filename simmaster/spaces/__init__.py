"""Gymnasium spaces: describing them as plain data, checking values against them, and flattening those into arrays."""
