"""What a simulator needs from a group of environments, whatever kind they are."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from simmaster.wire.layout import Arrays
from simmaster.wire.spaces import Spaces


class Outcome(NamedTuple):
    """One step of every environment in a group. One that ended has been reset already."""

    observation: Arrays
    reward: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_observation: Arrays
    """Meaningful only in the rows that ended. It may be empty if none did."""
    lives: NDArray[np.integer]
    """In the game that `observation` belongs to; 0 where there is no such thing."""


class Environments(Protocol):
    """Environments that step together. They may reuse the arrays that they return."""

    spaces: Spaces

    def reset(self) -> Outcome:
        """Start the first episodes, from the seeds given at construction."""

    def step(self, action: Arrays) -> Outcome:
        """Take one action in each."""

    def close(self) -> None:
        """Free what the environments hold."""


class Recipe(Protocol):
    """How to build environments. It is picklable, and holds none itself."""

    def __call__(self, seeds: Sequence[int], pulse: Callable[[], None]) -> Environments:
        """One environment for each seed. `pulse` is to be called after each piece of work that may be slow."""


class EnvironmentFault(Exception):
    """The environment in one row of a group raised, or broke the interface. That exception is the `__cause__`."""

    def __init__(self, row: int, doing: str) -> None:
        super().__init__(row, doing)
        self.row, self.doing = row, doing
