"""Master, predictor, memory and learner, joined."""
