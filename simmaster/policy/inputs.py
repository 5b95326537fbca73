"""From observations in the environment's own dtype to the float batches that a network takes."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from simmaster.policy.normalizers import Normalizer

_PIXEL_DEVIATION_FLOOR = 5 / 255  # Of the full range, so that a still background does not turn into noise.
_PIXEL_CLIP = 5.0
_IMAGES_FOR_STATISTICS = 128
_VECTOR_VARIANCE_FLOOR = 1e-8
_VECTOR_CLIP = 10.0


class Input(nn.Module):
    """Prepares one array of an observation. `shape` is that of a row of the result."""

    shape: tuple[int, ...]

    def observe(self, observations: Tensor) -> None:
        """Learn what is normal from a batch."""


class OneHotInput(Input):
    """For a Discrete space."""

    def __init__(self, space: spaces.Discrete[Any]) -> None:
        super().__init__()
        self.shape, self._start = (int(space.n),), int(space.start)

    def forward(self, observations: Tensor) -> Tensor:
        """[rows] to [rows, n]."""
        hot = torch.zeros(len(observations), *self.shape, device=observations.device)
        return hot.scatter_(1, observations.long().unsqueeze(1) - self._start, 1.0)


class BoxInput(Input):
    """For a Box that is not an image."""

    def __init__(self, space: spaces.Box, normalize: bool) -> None:
        super().__init__()
        self.shape = space.shape
        self.normalizer = Normalizer(space.shape, _VECTOR_VARIANCE_FLOOR) if normalize else None

    def forward(self, observations: Tensor) -> Tensor:
        """[rows, *shape], as float32."""
        if self.normalizer is None:
            return observations.float()
        scores: Tensor = self.normalizer(observations)
        return scores.clamp_(-_VECTOR_CLIP, _VECTOR_CLIP)

    def observe(self, observations: Tensor) -> None:
        """Add the batch to the running statistics."""
        if self.normalizer is not None:
            self.normalizer.update(observations)


class ImageInput(Input):
    """For an image. Without normalisation, the space's whole range becomes a range of 1."""

    def __init__(self, space: spaces.Box, channels_first: bool, normalize: bool) -> None:
        super().__init__()
        height, width, channels = image_size(space, channels_first)
        self.shape = (channels, height, width)
        self._channels_first = channels_first
        extent = float(space.high.max()) - float(space.low.min())
        self._extent = extent if 0 < extent < 2**16 else 1.0
        floor = (_PIXEL_DEVIATION_FLOOR * self._extent) ** 2
        self.normalizer = Normalizer(space.shape, floor, 1 / self._extent) if normalize else None

    def forward(self, observations: Tensor) -> Tensor:
        """[rows, channels, height, width] as float32, and channels-last in memory, which convolutions prefer."""
        if self.normalizer is None:
            pixels = observations.to(torch.float32, copy=True).mul_(1 / self._extent)
        else:
            pixels = self.normalizer(observations).clamp_(-_PIXEL_CLIP, _PIXEL_CLIP)
        if pixels.dim() == 3:
            return pixels.unsqueeze(3).permute(0, 3, 1, 2)
        if self._channels_first:
            return pixels.contiguous(memory_format=torch.channels_last)
        return pixels.permute(0, 3, 1, 2)

    def observe(self, observations: Tensor) -> None:
        """Add a sample of the batch to the running statistics: all of it would cost as much as acting."""
        if self.normalizer is not None:
            stride = max(1, len(observations) // _IMAGES_FOR_STATISTICS) | 1  # Odd, to fall on every client.
            self.normalizer.update(observations[::stride])


def is_image(space: spaces.Space[Any]) -> bool:
    """Any Box with three axes, or a uint8 one with two."""
    return isinstance(space, spaces.Box) and len(space.shape) in ((2, 3) if space.dtype == np.uint8 else (3,))


def image_size(space: spaces.Box, channels_first: bool) -> tuple[int, int, int]:
    """Height, width and channels."""
    if len(space.shape) == 2:
        return (space.shape[0], space.shape[1], 1)
    a, b, c = space.shape
    return (b, c, a) if channels_first else (a, b, c)
