"""`SimulatorMaster` and its internals: the server side, which receives simulators' states and sends them actions."""
