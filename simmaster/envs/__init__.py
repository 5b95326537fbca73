"""Environments of every kind, built and stepped in groups. Nothing here opens a socket."""
