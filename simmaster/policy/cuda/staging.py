"""`Staging`: copying arrays to a GPU asynchronously through pinned buffers, and copying results back."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.policy.tensors import as_tensor
from simmaster.spaces.nests import map_arrays


class _Buffer(NamedTuple):
    memory: Tensor
    emptied: Any
    """An event, which passes once the device has read all that was put in."""


class Staging:
    """Uploads arrays through two pinned buffers: the host fills one while the device reads the other.

    Arrays travel in their own dtype, so a frame takes a byte a pixel. One thread uses it, on one stream.
    """

    def __init__(self, device: torch.device, buffer_bytes: int = 8 << 20) -> None:
        self.device, self._size = device, buffer_bytes
        self._backend = torch.get_device_module(device)
        self._buffers: deque[_Buffer] = deque()
        self._filled = buffer_bytes

    def upload(self, nest: Any) -> Any:
        """Convert nested arrays to tensors on the device. On the CPU the tensors share the arrays' memory.

        Any tensors among them are there already.
        """
        convert = as_tensor if self.device.type == "cpu" else self._upload
        return map_arrays(lambda each: each if isinstance(each, Tensor) else convert(each), nest)

    def send(self, array: NDArray[Any], target: Tensor) -> None:
        """Copy `array` asynchronously into `target`, a contiguous tensor. The caller may reuse `array` at once."""
        if not array.size:
            return
        source = _bytes_of(as_tensor(np.ascontiguousarray(array)))
        for piece, place in zip(source.split(self._size), _bytes_of(target).split(self._size), strict=True):  # type: ignore[no-untyped-call]
            place.copy_(self._room_for(len(piece)).copy_(piece), non_blocking=True)

    def download(self, nest: Any) -> Any:
        """Convert nested tensors to arrays, synchronising only once. On the CPU they share the tensors' memory."""
        if self.device.type != "cpu":
            nest = map_arrays(lambda tensor: tensor.to("cpu", non_blocking=True), nest)
            self.wait()
        return map_arrays(Tensor.numpy, nest)

    def wait(self) -> None:
        """Wait until the device has done all that this thread has queued."""
        self._mark(self._backend.Event()).synchronize()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        self.send(array, target := torch.empty(array.shape, dtype=as_tensor(array).dtype, device=self.device))
        return target

    def _room_for(self, size: int) -> Tensor:
        if self._filled + size > self._size:
            self._rotate()
        self._filled += size
        return self._buffers[-1].memory[self._filled - size : self._filled]

    def _rotate(self) -> None:
        if self._buffers:
            self._mark(self._buffers[-1].emptied)
        if len(self._buffers) < 2:
            with torch.inference_mode(False):  # Or it could be written only in that mode.
                memory = torch.empty(self._size, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            self._buffers.append(_Buffer(memory, self._backend.Event()))
        else:
            self._buffers.rotate()
            self._buffers[-1].emptied.synchronize()
        self._filled = 0

    def _mark(self, event: Any) -> Any:
        event.record(self._backend.current_stream(self.device))
        return event


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)  # An axis of one may have any stride.
