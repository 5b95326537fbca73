"""Atari games from ale-py, with the standard preprocessing."""
