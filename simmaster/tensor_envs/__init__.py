"""Tensor environments, which simulate many copies in the run's own process, on the policy's device.

Some of them must start before torch is imported, so `opening` and `envs.tensor_factory` do not import it.
"""
