"""Nests of arrays: moving them to torch and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Tensors = dict[str, torch.Tensor]


def map_arrays(function: Callable[..., Any], nest: Any) -> Any:
    """Apply `function` to each array or tensor in any dicts and tuples. None stays None."""
    if isinstance(nest, dict):
        return {key: map_arrays(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map_arrays(function, item) for item in nest)
    return None if nest is None else function(nest)


def to_device(nest: Any, device: torch.device) -> Any:
    """Arrays as tensors of the same dtype. On the CPU they share memory."""

    def convert(array: NDArray[Any]) -> torch.Tensor:
        if array.dtype.kind == "u" and array.itemsize > 1:  # Torch can hardly compute with these.
            array = array.astype(np.float64)
        return torch.from_numpy(array).to(device)

    return map_arrays(convert, nest)


def to_numpy(nest: Any) -> Any:
    """Tensors as arrays."""
    return map_arrays(lambda tensor: tensor.cpu().numpy(), nest)
