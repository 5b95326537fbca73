"""Small tasks that ship with simmaster."""
