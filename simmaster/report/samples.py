"""Thinning a long series of points, so that it takes little RAM."""

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]
"""[point, (x, y)], finite and with rising x."""

_MOST_KEPT = 1600


class Samples:
    """Evenly spaced points of a series, and its last. Whenever there are too many, every other one goes."""

    def __init__(self) -> None:
        self._kept: list[tuple[float, float]] = []
        self._last: list[tuple[float, float]] = []  # The last point, unless it is among those kept.
        self._count, self._stride = 0, 1

    def add(self, x: float, y: float) -> None:
        self._last = [(x, y)]
        if self._count % self._stride == 0:
            self._kept.append(self._last.pop())
        if len(self._kept) > _MOST_KEPT:
            self._kept, self._stride = self._kept[::2], 2 * self._stride
        self._count += 1

    def points(self) -> Points:
        return np.array(self._kept + self._last, float).reshape(-1, 2)
