"""`Staging`: copying arrays to a GPU asynchronously through pinned memory, and copying results back."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.policy.tensors import as_tensor, torch_dtype
from simmaster.spaces.nests import map_arrays


class Staging:
    """Moves nested arrays to and from a device, on the calling thread's stream.

    Arrays travel in their own dtype, so a frame takes a byte a pixel. A large one goes in pieces of `piece_bytes`, so
    that the host fills one while the device reads another, and little RAM is pinned.
    """

    def __init__(self, device: torch.device, piece_bytes: int = 8 << 20) -> None:
        self.device, self._piece_bytes = device, piece_bytes

    def upload(self, nest: Any) -> Any:
        """Convert nested arrays to tensors on the device. On the CPU the tensors share the arrays' memory.

        Any tensors among them are there already.
        """
        convert = as_tensor if self.device.type == "cpu" else self._upload
        return map_arrays(lambda each: each if isinstance(each, Tensor) else convert(each), nest)

    def download(self, nest: Any) -> Any:
        """Convert nested tensors to arrays, synchronising only once. On the CPU they share the tensors' memory."""
        if self.device.type != "cpu":
            nest = map_arrays(lambda tensor: tensor.to("cpu", non_blocking=True), nest)
            self.wait()
        return map_arrays(Tensor.numpy, nest)

    def wait(self) -> None:
        """Wait until the device has done all that this thread has queued."""
        if self.device.type != "cpu":
            torch.cuda.current_stream(self.device).synchronize()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        if array.nbytes <= self._piece_bytes:
            return pinned(array).to(self.device, non_blocking=True)
        target = torch.empty(array.size, dtype=torch_dtype(array.dtype), device=self.device)
        numbers, size = array.ravel(), max(1, self._piece_bytes // array.itemsize)
        for start in range(0, array.size, size):
            target[start : start + size].copy_(pinned(numbers[start : start + size]), non_blocking=True)
        return target.view(array.shape)


def pinned(array: NDArray[Any]) -> Tensor:
    """Copy an array into pinned memory. Torch reuses that once the tensor is dropped and the device has read it."""
    tensor = torch.empty(array.shape, dtype=torch_dtype(array.dtype), pin_memory=True)
    tensor.numpy()[...] = array
    return tensor
