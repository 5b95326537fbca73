"""simmaster's environments, for use with any framework.

If a module of your own has this name, `from simmaster import MultiprocessingEnv` is the same class.
"""

from simmaster.simulators.multiprocessing_env import MultiprocessingEnv

__all__ = ["MultiprocessingEnv"]
