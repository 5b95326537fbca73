"""Nests of arrays: moving them to torch and back."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.wire.nests import map_arrays

Tensors = dict[str, torch.Tensor]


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
