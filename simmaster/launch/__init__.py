"""Starting, calling and restarting child processes, and this process's share of the machine."""
