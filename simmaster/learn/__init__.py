"""The learner: its gradient steps, its optimiser, its thread, and its collective calls to other ranks."""
