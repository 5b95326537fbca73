"""Kernels that prepare a CNN's work, each in one pass over a batch of images where NumPy and torch take several."""

import numpy as np
from numpy.typing import NDArray

from simmaster.kernels.jit import helper, kernel
from simmaster.kernels.plans import ByteMaps, ByteMatrix, Matrix, Vector

_Words = NDArray[np.unsignedinteger]  # Indices into these are unsigned too, to save Numba's check for negative ones.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, as in Fibonacci hashing.


@kernel
def standardize(pixels: ByteMatrix, centre: Vector, scale: Vector, clip: float) -> Matrix:
    """Centre, scale and clip each row of pixels, as `policy/inputs.py` does."""
    scores, limit = np.empty(pixels.shape, np.float32), np.float32(clip)
    for row in range(len(pixels)):
        for i in range(pixels.shape[1]):
            scores[row, i] = min(max((np.float32(pixels[row, i]) - centre[i]) * scale[i], -limit), limit)
    return scores


@helper
def _is_at(windows: _Words, index: int, maps: _Words, row: int, top: np.uint64, left: np.uint64) -> bool:
    """Return whether the window at this index equals the one at this place in the maps."""
    differences = np.uint64(0)
    for i in range(np.uint64(windows.shape[1])):
        for j in range(np.uint64(windows.shape[2])):
            differences |= windows[index, i, j] ^ maps[row, top + i, left + j]
    return bool(differences == 0)


@helper
def _copy_and_hash(windows: _Words, index: int, maps: _Words, row: int, top: np.uint64, left: np.uint64) -> np.uint64:
    digest = np.uint64(0)
    for i in range(np.uint64(windows.shape[1])):
        for j in range(np.uint64(windows.shape[2])):
            windows[index, i, j] = word = maps[row, top + i, left + j]
            digest = (digest + np.uint64(word)) * _MULTIPLIER
    return digest


@helper
def _distinct(maps: _Words, words: int, side: int, stride: int) -> tuple[ByteMatrix, NDArray[np.int32]]:
    """Find the distinct windows in [rows, height, width × `words`]. A collision in the table costs only a duplicate."""
    height, width = (maps.shape[1] - side) // stride + 1, (maps.shape[2] // words - side) // stride + 1
    ids = np.empty((len(maps), height, width, 1), np.int32)
    windows, count = np.empty((ids.size, side, side * words), maps.dtype), 0  # Only the part that is used takes RAM.
    bits = int(np.log2(ids.size)) + 1
    table = np.full(1 << bits, -1, np.int32)
    for row in range(len(maps)):
        for y in range(height):
            for x in range(width):
                top, left = np.uint64(y * stride), np.uint64(x * stride * words)
                found = ids[row - 1, y, x, 0] if row else -1  # Most windows are background, as in the image before.
                if found < 0 or not _is_at(windows, found, maps, row, top, left):
                    slot = _copy_and_hash(windows, count, maps, row, top, left) >> np.uint64(64 - bits)
                    found = table[slot]
                    if found < 0 or not _is_at(windows, found, maps, row, top, left):
                        table[slot] = found = count
                        count += 1
                ids[row, y, x, 0] = found
    return windows[:count].reshape(count, -1).view(np.uint8), ids


@kernel
def distinct_windows(maps: ByteMaps, side: int, stride: int) -> tuple[ByteMatrix, NDArray[np.int32]]:
    """Find the distinct windows in [rows, height, width, a pixel's bytes], as `policy/cpu/repeats.py` does.

    A pixel must have a multiple of four bytes.
    """
    lines, size = maps.reshape(len(maps), maps.shape[1], -1), maps.shape[3]
    if size % 8 == 0:
        return _distinct(lines.view(np.uint64), size // 8, side, stride)
    return _distinct(lines.view(np.uint32), size // 4, side, stride)
