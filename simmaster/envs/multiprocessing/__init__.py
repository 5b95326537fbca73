"""A Gymnasium vector environment whose copies run in worker processes."""
