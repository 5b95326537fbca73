"""`Graphs`: replaying a network from CUDA graphs, since launching kernels one by one takes longer than they run."""

from collections.abc import Callable
from typing import Any

import numpy as np

from simmaster.policy.cuda.recording import Recording, Recordings, arrays_in
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.tensors import as_tensor
from simmaster.spaces.nests import map_arrays

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
"""A graph has fixed shapes, so a batch is padded to the next of these. A larger one needs no graph."""


class Graphs:
    """Calls `function` by replaying a CUDA graph. Its arguments are batches of one size, with independent rows.

    Batches are padded to a few sizes, each captured on first use. A CPU pads them too, but just calls `function`.
    """

    def __init__(self, function: Callable[..., Any], staging: Staging) -> None:
        self._function, self._staging, self._recordings = function, staging, Recordings(self)

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's results as tensors, which the next call may overwrite."""
        arrays = arrays_in(arguments)
        rows = len(arrays[0])
        if rows > BATCH_SIZES[-1]:
            return self._function(*self._staging.upload(arguments))
        size = next(size for size in BATCH_SIZES if size >= rows)
        if (key := (size, *(argument is None for argument in arguments))) not in self._recordings:
            self._recordings[key] = self._record(arguments, size)
        recording = self._recordings[key]
        for array, tensor in zip(arrays, arrays_in(recording.inputs), strict=True):
            self._staging.send(array, tensor[:rows])
        if recording.graph is None:
            recording.outputs = self._function(*recording.inputs)
        else:
            recording.replay()
        return map_arrays(lambda tensor: tensor[:rows], recording.outputs)

    def close(self) -> None:
        self._recordings.close()

    def _record(self, arguments: Any, size: int) -> Recording:
        """Capture a call on `size` rows. The padding copies real rows, since zeros may not be valid observations."""
        device = self._staging.device
        recording = Recording(map_arrays(lambda array: as_tensor(np.repeat(array[:1], size, 0)).to(device), arguments))
        if device.type == "cuda":
            recording.capture(self._function, device)
        return recording
