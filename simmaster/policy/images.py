"""Which spaces are images, and which of their axes is which."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn


class Image(NamedTuple):
    """An image space. A fourth axis, in front, is a stack of frames, whose channels are laid side by side."""

    height: int
    width: int
    channels: int
    layout: str

    @property
    def side(self) -> int:
        """The shorter of its height and width."""
        return min(self.height, self.width)


def as_image(space: spaces.Space[Any], layout: str = "auto") -> Image | None:
    """Any Box with three axes is an image, and so is a uint8 one with two or four."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in ((2, 3, 4) if space.dtype == np.uint8 else (3,)):
        return None
    if len(space.shape) == 2:
        return Image(space.shape[0], space.shape[1], 1, "channels_last")
    *stack, a, b, c = space.shape
    if layout == "channels_first" or (layout == "auto" and a < c):
        return Image(b, c, a * math.prod(stack), "channels_first")
    return Image(a, b, c * math.prod(stack), "channels_last")


def as_floats(pixels: Tensor) -> Tensor:
    """Bytes as numbers from 0 to 1. Floats are ready as they are."""
    return pixels.float().mul_(1 / 255) if pixels.dtype == torch.uint8 else pixels


class ForConvolution(nn.Module):
    """Images as [rows, channels, height, width], and channels-last in memory, which convolutions prefer."""

    def __init__(self, image: Image) -> None:
        super().__init__()
        self._channels_first = image.layout == "channels_first"

    def forward(self, pixels: Tensor) -> Tensor:
        """From [rows, *the space's shape]. Pixels that are channels-last already are not copied."""
        if self._channels_first:  # Not by `memory_format`, which vmap refuses.
            return pixels.flatten(1, -3).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        if pixels.dim() == 5:
            pixels = pixels.movedim(1, 3).flatten(3)
        return (pixels.unsqueeze(3) if pixels.dim() == 3 else pixels).permute(0, 3, 1, 2)
