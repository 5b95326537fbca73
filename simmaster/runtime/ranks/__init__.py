"""Running one experiment on several learner processes (ranks) under `torchrun`."""
