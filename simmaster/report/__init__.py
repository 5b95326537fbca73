"""A run's output for people: the terminal display, the HTML report, TensorBoard, plots and videos."""
