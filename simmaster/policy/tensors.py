"""Converting between NumPy arrays and torch tensors."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.spaces.nests import map_arrays

Tensors = dict[str, torch.Tensor]


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Wrap an array as a tensor. A wide unsigned dtype, which torch can hardly compute with, becomes float64."""
    return torch.from_numpy(array.astype(np.float64) if array.dtype.kind == "u" and array.itemsize > 1 else array)


@cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """Return the dtype that `as_tensor` gives an array of this one."""
    return as_tensor(np.empty(0, dtype)).dtype


def to_device(nest: Any, device: torch.device) -> Any:
    """Convert nested arrays to tensors on `device`. On the CPU the tensors share the arrays' memory."""
    return map_arrays(lambda array: as_tensor(array).to(device), nest)


def to_numpy(nest: Any) -> Any:
    return map_arrays(lambda tensor: tensor.cpu().numpy(), nest)


def cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
