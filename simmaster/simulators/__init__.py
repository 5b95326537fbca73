"""The simulator's side: environments, stepped in groups, behind two sockets."""
