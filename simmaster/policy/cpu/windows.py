"""The distinct windows in a batch of images, found without sorting."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Windows(NamedTuple):
    """Equal windows nearly always have one id. Unequal ones never do."""

    contents: NDArray[Any]
    """By id: a window's numbers, in the order of height, width and channel."""
    ids: NDArray[np.int32]
    """[rows, height, width, 1]: which window lies at each place. These are maps, and have windows, in their turn."""

    @property
    def share(self) -> float:
        """Of all the windows, those that are distinct."""
        return len(self.contents) / self.ids.size


def distinct_windows(maps: NDArray[Any], kernel: int, stride: int) -> Windows:
    """Those that a convolution would see in [rows, height, width, channels]. They are compared bit by bit."""
    maps = np.ascontiguousarray(maps)
    rows, height, width, channels = maps.shape
    places = rows, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    across = channels * maps.itemsize
    strides = height * width * across, stride * width * across, stride * across, width * across
    # Each line of a window is one item, since NumPy is slow to copy short runs of small ones.
    lines = np.ndarray((*places, kernel), (np.void, kernel * across), maps, strides=strides)
    windows = lines.copy().view(maps.dtype).reshape(-1, kernel * kernel * channels)
    twins, ids = _twins(windows), np.empty(len(windows), np.int32)
    kept = np.flatnonzero(twins == np.arange(len(twins)))
    ids[kept] = np.arange(len(kept))
    return Windows(windows.take(kept, 0), ids.take(twins).reshape(*places, 1))


def _twins(rows: NDArray[Any]) -> NDArray[np.int64]:
    """For each row, the one that holds its slot in a hash table if the two are equal, and otherwise itself."""
    words, bits = rows.view(f"u{math.gcd(rows[0].nbytes, 8)}"), len(rows).bit_length()
    slots = (np.einsum("ij,j->i", words, _multipliers(words.shape[1])) >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(1 << bits, np.int64)
    table[slots] = np.arange(len(rows))
    twins: NDArray[np.int64] = table.take(slots)
    unequal = np.flatnonzero(words != words.take(twins, 0)) // words.shape[1]
    twins[unequal] = unequal
    return twins


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)
