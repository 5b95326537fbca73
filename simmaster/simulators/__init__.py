"""Simulator processes: their loop, and launching and supervising them."""
