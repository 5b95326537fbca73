"""`SimulatorMaster`, its server and its connections: the side of the wire that receives states and sends actions."""
