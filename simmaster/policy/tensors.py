"""Nests of arrays: moving them to a device and back."""

import logging
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.errors import ConfigError
from simmaster.wire.nests import map_arrays

Tensors = dict[str, torch.Tensor]


def choose_device(name: str, key: str = "run.device", rank: int | None = None) -> torch.device:
    """The device that the name stands for on this machine. Its ranks take the GPUs in turn, unless one is named.

    `auto` is a GPU only if a kernel really runs on it: a build of torch has kernels for only some models.
    """
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        raise ConfigError(f"{key} is {name}, but torch {torch.__version__} finds {found} GPUs. Use auto or cpu.")
    if device.index is None and rank is not None:
        device = torch.device("cuda", rank % found)
    try:
        torch.ones(1, device=device).add_(1).item()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        problem = f"torch {torch.__version__} cannot compute on {device}: {cause}"
        if name != "auto":
            raise ConfigError(f"{key} is {name}, but {problem}\nUse auto or cpu.") from None
        _warn_once(f"using the CPU, because {problem}")
        return torch.device("cpu")
    return device


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("simmaster").warning(message)


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """With the same dtype and memory, unless it is a wide unsigned one, which torch can hardly compute with."""
    return torch.from_numpy(array.astype(np.float64) if array.dtype.kind == "u" and array.itemsize > 1 else array)


def to_device(nest: Any, device: torch.device) -> Any:
    """Arrays as tensors. On the CPU they share memory."""
    return map_arrays(lambda array: as_tensor(array).to(device), nest)


def to_numpy(nest: Any) -> Any:
    """Tensors as arrays."""
    return map_arrays(lambda tensor: tensor.cpu().numpy(), nest)
