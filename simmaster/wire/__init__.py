"""The protocol between simulators and the master: the codec, the messages, ZeroMQ addresses and keys."""
