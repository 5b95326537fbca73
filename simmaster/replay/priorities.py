"""`Priorities`: drawing rows in proportion to a number for each, from a tree of their sums (Schaul et al. 2016)."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BRANCHES = 16  # A wide tree has few levels, and each level costs a few calls of NumPy.


class Priorities:
    """A priority for each of `capacity` rows, all 0 at first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        return self._levels[0].reshape(-1)[rows]

    def __setitem__(self, rows: NDArray[np.int64], priorities: ArrayLike) -> None:
        self._levels[0].reshape(-1)[rows] = priorities
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            rows = rows // _BRANCHES
            above.reshape(-1)[rows] = below[rows].sum(1)  # Summing afresh lets no rounding error build up.

    def draw(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Draw rows with replacement. One whose priority is 0 is never drawn."""
        rows = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            sums = level[rows].cumsum(1)
            rows = _BRANCHES * rows + (sums > rng.random((count, 1)) * sums[:, -1:]).argmax(1)
        return rows

    @cached_property
    def _levels(self) -> list[NDArray[np.float64]]:
        """The priorities, and then each level of their sums, as [node, branch]."""
        levels = [np.zeros((math.ceil(self._capacity / _BRANCHES), _BRANCHES))]
        while len(levels[-1]) > 1:
            levels.append(np.zeros((math.ceil(len(levels[-1]) / _BRANCHES), _BRANCHES)))
        return levels
