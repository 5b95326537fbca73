"""Finite differences: workers play perturbed copies of the policy, and send back a few bytes an episode."""
