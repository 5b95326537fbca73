"""The network protocol between simulators and the master: serialisation, messages, ZeroMQ sockets and CURVE keys."""
