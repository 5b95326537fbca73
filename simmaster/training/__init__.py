"""Gathering experience on the master: the collector, its actors, the rollout buffer and episode statistics."""
