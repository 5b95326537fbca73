"""`simmaster simulate`: running a master's simulators on a remote host."""
