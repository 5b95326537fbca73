"""Recognising image spaces and their axes, and arranging pixels for convolutions."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

_SMALLEST_GREY_FRAME = 64  # A smaller matrix of floats is more likely a table.


class Image(NamedTuple):
    """The size and layout of an image space. A fourth axis is a stack of frames, which count as more channels."""

    height: int
    width: int
    channels: int
    layout: str
    height_axis: int
    """The height's place among the space's axes. The width's is the next."""

    @property
    def side(self) -> int:
        """The shorter of height and width."""
        return min(self.height, self.width)


def as_image(space: spaces.Space[Any], layout: str = "auto", encoding_version: int = 2) -> Image | None:
    """Return the `Image` for a Box with 3 or 4 axes, or a 2-axis one that looks like a grey frame; otherwise None."""
    if not isinstance(space, spaces.Box) or len(shape := space.shape) not in (2, 3, 4):
        return None
    if encoding_version == 1 and len(shape) != 3 and space.dtype != np.uint8:
        return None
    if len(shape) == 2:
        return Image(shape[0], shape[1], 1, "channels_last", 0) if _is_grey_frame(space) else None
    *stack, a, b, c = shape
    if layout == "channels_first" or (layout == "auto" and a < c):
        return Image(b, c, a * math.prod(stack), "channels_first", len(stack) + 1)
    if encoding_version > 1 and stack and max(b, c) < min(*stack, a):  # The stack comes after the width too.
        return Image(stack[0], a, b * c, "channels_last", 0)
    return Image(a, b, c * math.prod(stack), "channels_last", len(stack))


def _is_grey_frame(box: spaces.Box) -> bool:
    if box.dtype == np.uint8:
        return True
    has_pixel_bounds = (box.low == 0).all() and any((box.high == white).all() for white in (1, 255))
    return min(box.shape) >= _SMALLEST_GREY_FRAME and bool(has_pixel_bounds)


def as_floats(pixels: Tensor) -> Tensor:
    """Scale bytes to floats from 0 to 1, and leave floats as they are."""
    return pixels.float().mul_(1 / 255) if pixels.dtype == torch.uint8 else pixels


class ForConvolution(nn.Module):
    """Arranges images as [rows, channels, height, width], stored channels-last, which convolutions prefer."""

    def __init__(self, image: Image) -> None:
        super().__init__()
        self._channels_first = image.layout == "channels_first"
        self._stack_first = image.height_axis > 0

    def forward(self, pixels: Tensor) -> Tensor:
        """Return [rows, *the space's shape] as [rows, channels, height, width], copying only if it must."""
        if self._channels_first:  # Not by `memory_format`, which vmap refuses.
            return pixels.flatten(1, -3).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        if pixels.dim() == 5:
            pixels = (pixels.movedim(1, 3) if self._stack_first else pixels).flatten(3)
        return (pixels.unsqueeze(3) if pixels.dim() == 3 else pixels).permute(0, 3, 1, 2)
