"""Nests of arrays: moving them to a device and back."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.spaces.nests import map_arrays

Tensors = dict[str, torch.Tensor]


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """With the same dtype and memory, unless it is a wide unsigned one, which torch can hardly compute with."""
    return torch.from_numpy(array.astype(np.float64) if array.dtype.kind == "u" and array.itemsize > 1 else array)


def to_device(nest: Any, device: torch.device) -> Any:
    """Arrays as tensors. On the CPU they share memory."""
    return map_arrays(lambda array: as_tensor(array).to(device), nest)


def to_numpy(nest: Any) -> Any:
    """Tensors as arrays."""
    return map_arrays(lambda tensor: tensor.cpu().numpy(), nest)
