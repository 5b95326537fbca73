"""Finding the distinct convolution windows in a batch of images, by hashing."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Windows(NamedTuple):
    """A batch's distinct windows. Equal windows nearly always share an id, and unequal ones never do."""

    contents: NDArray[Any]
    """Each id's window, in the order of height, width and channel."""
    ids: NDArray[np.int32]
    """The id at each place, as [rows, height, width, 1]. The next layer takes windows of these."""

    @property
    def share(self) -> float:
        """The fraction of all the windows that are distinct."""
        return len(self.contents) / self.ids.size


def distinct_windows(maps: NDArray[Any], kernel: int, stride: int) -> Windows:
    """Find the bitwise distinct windows that a convolution would see in [rows, height, width, channels]."""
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
    """Return for each row the index of an equal row found by hashing, or its own index if none is found."""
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
