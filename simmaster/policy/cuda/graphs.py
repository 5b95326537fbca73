"""`Graphs`: replaying a network from CUDA graphs, since launching kernels one by one takes longer than they run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from simmaster.policy.cuda.recording import GraphRecording, GraphRecordings, arrays_in
from simmaster.policy.cuda.staging import Staging, pinned
from simmaster.spaces.nests import map_arrays

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
"""A graph has fixed shapes, so a batch is padded to the next of these. A larger one needs no graph."""


class Graphs:
    """Calls a `function` of tensors on arrays, by replaying a CUDA graph. They are batches with independent rows.

    Batches are padded to a few sizes, each captured on first use. A graph holds the copies from and to pinned memory
    too, so that a call launches nothing else.
    """

    def __init__(self, function: Callable[..., Any], staging: Staging) -> None:
        self._function, self._staging, self._recordings = function, staging, GraphRecordings(self)

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's results as new arrays."""
        arrays = arrays_in(arguments)
        rows = len(arrays[0])
        if rows > BATCH_SIZES[-1]:
            return self._staging.download(self._function(*self._staging.upload(arguments)))
        size = next(size for size in BATCH_SIZES if size >= rows)
        if (key := (size, *(argument is None for argument in arguments))) not in self._recordings:
            self._recordings[key] = self._record(arguments, size)
        recording = self._recordings[key]
        for array, tensor in zip(arrays, arrays_in(recording.inputs), strict=True):
            tensor.numpy()[:rows] = array
        recording.replay()
        self._staging.wait()
        return map_arrays(lambda tensor: tensor.numpy()[:rows].copy(), recording.outputs)

    def close(self) -> None:
        self._recordings.close()

    def _record(self, arguments: Any, size: int) -> GraphRecording:
        """Capture a call on `size` rows. The padding copies real rows, since zeros may not be valid observations."""
        device = self._staging.device
        recording = GraphRecording(map_arrays(lambda array: pinned(np.repeat(array[:1], size, 0)), arguments))
        on_host: list[Tensor] = []  # The call before the capture allocates these, which a capture may not.

        def call(*inputs: Any) -> Any:
            results = self._function(*map_arrays(lambda tensor: tensor.to(device, non_blocking=True), inputs))
            if not on_host:
                map_arrays(lambda result: on_host.append(result.to("cpu", non_blocking=True)), results)
            places = iter(on_host)
            return map_arrays(lambda result: next(places).copy_(result, non_blocking=True), results)

        recording.capture(call, device)
        self._staging.wait()
        return recording
