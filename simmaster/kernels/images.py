"""Kernels that prepare a CNN's work, each in one pass over a batch of images where NumPy and torch take several."""

import numpy as np
from numpy.typing import NDArray

from simmaster.kernels.jit import helper, kernel
from simmaster.kernels.plans import ByteMaps, ByteMatrix, Matrix, Vector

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
def _distinct(
    maps: NDArray[np.unsignedinteger], channels: int, side: int, stride: int
) -> tuple[ByteMatrix, NDArray[np.int32]]:
    rows, height, width = (
        len(maps),
        (maps.shape[1] - side) // stride + 1,
        (maps.shape[2] // channels - side) // stride + 1,
    )
    ids, line = np.empty((rows, height, width, 1), np.int32), side * channels
    windows, count = np.empty((ids.size, side, line), maps.dtype), 0  # Only the part that is used takes RAM.
    bits = int(np.log2(ids.size)) + 1
    table, shift = np.full(1 << bits, -1, np.int32), np.uint64(64 - bits)
    for row in range(rows):
        for y in range(height):
            for x in range(width):
                # Most windows are background, like the one at their place in the image before.
                top, left, found = np.uint64(y * stride), np.uint64(x * stride * channels), -1
                guess = ids[row - 1, y, x, 0] if row else -1
                if guess >= 0 and _is_at(windows, guess, maps, row, top, left):
                    found = guess
                else:
                    digest = np.uint64(0)
                    for i in range(np.uint64(side)):
                        for j in range(np.uint64(line)):
                            windows[count, i, j] = word = maps[row, top + i, left + j]
                            digest = (digest + np.uint64(word)) * _MULTIPLIER
                    found = table[digest >> shift]
                    if found < 0 or not _is_at(windows, found, maps, row, top, left):
                        table[digest >> shift] = found = count
                        count += 1
                ids[row, y, x, 0] = found
    return windows[:count].reshape(count, side * line).view(np.uint8), ids


@helper
def _is_at(
    windows: NDArray[np.unsignedinteger],
    index: int,
    maps: NDArray[np.unsignedinteger],
    row: int,
    top: np.uint64,
    left: np.uint64,
) -> bool:
    differences = np.uint64(0)
    for i in range(np.uint64(windows.shape[1])):
        for j in range(np.uint64(windows.shape[2])):
            differences |= windows[index, i, j] ^ maps[row, top + i, left + j]
    return bool(differences == 0)


@kernel
def distinct_windows(maps: ByteMaps, side: int, stride: int) -> tuple[ByteMatrix, NDArray[np.int32]]:
    """Find the distinct windows in [rows, height, width, a pixel's bytes], as `policy/cpu/repeats.py` does.

    A pixel must have a multiple of four bytes.
    """
    lines, size = maps.reshape(len(maps), maps.shape[1], -1), maps.shape[3]
    if size % 8 == 0:
        return _distinct(lines.view(np.uint64), size // 8, side, stride)
    return _distinct(lines.view(np.uint32), size // 4, side, stride)
