"""Downscaling Atari screens and stacking the frames, for several games at once."""

import math

import numpy as np
from numpy.typing import NDArray


class Frames:
    """Several games' frame stacks. Write each grey screen into `screens`, and then call `push` or `restart`.

    A frame's pixel is the mean of the screen's area that it covers. A screen is cut into bands that shrink
    independently, and only those that have changed are worked on.
    """

    def __init__(self, count: int, screen_shape: tuple[int, int], size: int, stack: int) -> None:
        self.screens = np.zeros((count, *screen_shape), np.uint8)
        self.stacks = np.zeros((count, size, size, stack), np.uint8)
        """The newest frame is last, as the first convolution wants it."""
        self._down, self._across = (_overlaps(size, side) for side in screen_shape)
        self._bands = self.screens.reshape(-1, len(self._down) * screen_shape[1]).view(np.uint64)
        self._bands_before = np.zeros_like(self._bands)
        self._frames = np.zeros((count, size, size), np.uint8)

    def push(self) -> None:
        """Downscale the screens, append them to the stacks, and drop the oldest frames."""
        pixels = self.stacks.reshape(-1).data
        pixels[:-1] = pixels[1:]  # One move of the whole block ages every frame.
        self.stacks[..., -1] = self._shrink()

    def restart(self, games: NDArray[np.bool_] | slice = slice(None)) -> None:
        """Zero these games' stacks, and make each game's current screen its newest frame."""
        self.stacks[games] = 0
        self.stacks[games, ..., -1] = self._shrink()[games]

    def _shrink(self) -> NDArray[np.uint8]:
        if len(changed := np.flatnonzero((self._bands != self._bands_before).any(1))):
            bands = self._bands_before[changed] = self._bands[changed]
            lines = self._down.T @ bands.view(np.uint8).reshape(len(bands), len(self._down), -1).astype(np.float32)
            # One large product would start BLAS's threads. The sums are whole numbers, so no order changes them.
            sums = lines.reshape(len(bands), -1, len(self._across)) @ self._across
            means = np.rint(sums / np.float32(len(self._down) * len(self._across)))
            self._frames.reshape(len(self._bands), -1)[changed] = means.reshape(len(changed), -1)
        return self._frames


def _overlaps(new: int, old: int) -> NDArray[np.float32]:
    """Return the [old, new] weights for resizing one axis, with both sizes over their GCD. A column sums to old."""
    new, old = new // math.gcd(new, old), old // math.gcd(new, old)
    fine = np.arange(new * old)
    overlaps = np.zeros((old, new), np.float32)
    np.add.at(overlaps, (fine // new, fine // old), 1)
    return overlaps
