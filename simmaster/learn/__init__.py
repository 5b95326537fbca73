"""Returns, losses and the learner. No thread, socket or file."""
