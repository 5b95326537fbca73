"""The master thread, its clients, their memory and the predictor."""
