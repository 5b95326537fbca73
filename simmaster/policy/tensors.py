"""Nests of arrays: moving them to a device and back."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.errors import ConfigError
from simmaster.wire.nests import map_arrays

Tensors = dict[str, torch.Tensor]


def choose_device(name: str, key: str = "run.device") -> torch.device:
    """The device that the name stands for on this machine."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ConfigError(f"{key} is {name}, but torch {torch.__version__} finds {found} GPUs. Use auto or cpu.")
    return device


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
