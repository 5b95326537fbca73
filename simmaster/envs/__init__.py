"""Building and stepping Gymnasium, vector, Atari and PettingZoo environments. Nothing here opens a socket.

A *group* is a set of environments in one process that are stepped together, as one batch.
"""
