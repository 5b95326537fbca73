"""The gradient-based algorithms, one to a file, and the return estimators that they share."""
