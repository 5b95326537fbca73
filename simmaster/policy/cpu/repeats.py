"""Faster convolutions on the CPU, which compute each distinct patch (window) in a batch of images only once.

A game's frames are mostly background, and the same few sprites. So a layer's output is kept as a table of its
distinct vectors, and maps of their ids. The next layer's windows are windows of ids, which repeat too, if less often.
Only rounding differs from plain convolutions, and autograd adds up the gradients of a window's copies.
"""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from simmaster.policy.images import as_floats

FEWEST_ROWS = 8
_FEWEST_NUMBERS = 400_000  # With less, looking for repeats costs more than it saves.
_LARGEST_SHARE = 0.5  # Gathering windows for a matrix product costs up to twice what a convolution does.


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


window_finder = ContextVar("window_finder", default=distinct_windows)
"""The function that `convolve_once` finds windows with. Code that has the fused kernels sets a faster one."""


def convolve_once(pixels: Tensor, layers: Sequence[nn.Conv2d]) -> tuple[Tensor, int]:
    """Apply the first layers, each with a ReLU, for as long as computing each distinct window only once is faster.

    Return the float feature maps and the number of layers applied, which may be 0. The layers must have square
    kernels and no padding, and the first layer's stride must divide its kernel.
    """
    if not (_is_plain_data(pixels) and _is_promising(pixels)):
        return as_floats(pixels), 0
    # The first layer's windows overlap. It is cheaper to compare the tiles that they are made of.
    tile, find_windows = layers[0].stride[0], window_finder.get()
    tiles, ids = find_windows(pixels.permute(0, 2, 3, 1).numpy(), tile, tile)
    table, done = torch.from_numpy(tiles), 0
    for layer in layers:
        side = layer.kernel_size[0] // tile
        if (found := find_windows(ids, side, layer.stride[0] // tile)).share > _LARGEST_SHARE:
            break
        # In the order of a gathered window: its tiles' row and column, and then the numbers of one tile.
        weight = layer.weight.permute(0, 2, 3, 1).reshape(layer.out_channels, side, tile, side, -1).transpose(2, 3)
        windows = _look_up(as_floats(table), found.contents).flatten(1)
        table = functional.linear(windows, weight.flatten(1), layer.bias).relu_()
        done, ids, tile = done + 1, found.ids, 1
    return (_look_up(table, ids[..., 0]).permute(0, 3, 1, 2) if done else as_floats(pixels)), done


def _look_up(table: Tensor, ids: NDArray[Any]) -> Tensor:
    return table.index_select(0, torch.from_numpy(ids.ravel()).long()).view(*ids.shape, -1)


def _is_promising(pixels: Tensor) -> bool:
    """Guess whether enough windows repeat to save time. Never in bf16, where each new shape compiles a kernel."""
    if len(pixels) < FEWEST_ROWS or pixels.numel() < _FEWEST_NUMBERS or torch.is_autocast_enabled("cpu"):
        return False
    first, last = pixels[0].numpy(), pixels[-1].numpy()
    return bool(2 * np.count_nonzero(first == last) > first.size)


def _is_plain_data(pixels: Tensor) -> bool:
    """Return whether NumPy can read the pixels: they are on the CPU, and not being traced or differentiated."""
    is_recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return pixels.is_cpu and not (is_recorded or pixels.requires_grad or torch._C._are_functorch_transforms_active())
