"""`Graphs`: replaying a network from CUDA graphs, since launching kernels one by one takes longer than they run."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from simmaster.errors import RunError
from simmaster.policy.cuda import captures
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.tensors import as_tensor
from simmaster.spaces.nests import map_arrays

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
"""A graph has fixed shapes, so a batch is padded to the next of these. A larger one needs no graph."""


@dataclass
class _Recording:
    """A graph, and the tensors that it reads and writes. Off a GPU there are only the inputs."""

    inputs: Any
    outputs: Any = None
    graph: torch.cuda.CUDAGraph | None = None

    def destroy(self) -> None:
        """Free the graph now, even if an exception's traceback still refers to this recording."""
        with captures.lock:
            if self.graph is not None:
                self.graph.reset()
            self.inputs = self.outputs = self.graph = None


class Graphs:
    """Calls `function` by replaying a CUDA graph. Its arguments are batches of one size, with independent rows.

    Batches are padded to a few sizes, each captured on first use. A CPU pads them too, but just calls `function`.
    """

    def __init__(self, function: Callable[..., Any], staging: Staging) -> None:
        self._function, self._staging = function, staging
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        weakref.finalize(self, _destroy_all, self._recordings).atexit = False

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's results as tensors, which the next call may overwrite."""
        arrays = _arrays_in(arguments)
        rows = len(arrays[0])
        if rows > BATCH_SIZES[-1]:
            return self._function(*self._staging.upload(arguments))
        size = next(size for size in BATCH_SIZES if size >= rows)
        if (key := (size, *(argument is None for argument in arguments))) not in self._recordings:
            self._recordings[key] = self._record(arguments, size)
        recording = self._recordings[key]
        for array, tensor in zip(arrays, _arrays_in(recording.inputs), strict=True):
            self._staging.send(array, tensor[:rows])
        if recording.graph is None:
            recording.outputs = self._function(*recording.inputs)
        else:
            recording.graph.replay()
        return map_arrays(lambda tensor: tensor[:rows], recording.outputs)

    def close(self) -> None:
        _destroy_all(self._recordings)

    def _record(self, arguments: Any, size: int) -> _Recording:
        """Capture a call on `size` rows. The padding copies real rows, since zeros may not be valid observations."""
        device = self._staging.device
        inputs = map_arrays(lambda array: as_tensor(np.repeat(array[:1], size, 0)).to(device), arguments)
        recording = _Recording(inputs)
        if device.type == "cuda":
            _capture(partial(self._function, *inputs), recording, device)
        return recording


def _capture(call: Callable[[], Any], recording: _Recording, device: torch.device) -> None:
    """Capture `call` into the recording's graph and outputs.

    A failure ends the run, because torch may leave its allocator and random generator in the middle of the capture.
    """
    stream = torch.cuda.current_stream(device)
    if stream == torch.cuda.default_stream(device):  # That one cannot capture. The master's own can.
        stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        call()  # cuDNN and cuBLAS choose their kernels and take their workspaces.
        with captures.alone():
            recording.graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(recording.graph, stream=stream, capture_error_mode="thread_local"):
                    recording.outputs = call()
            except Exception as error:
                recording.destroy()
                raise RunError(
                    f"capturing a CUDA graph of the policy failed: {error.__context__ or error}\n"
                    "Torch cannot safely use the GPU after that, so resume the run in a new process."
                ) from error


def _destroy_all(recordings: dict[tuple[int, ...], _Recording]) -> None:
    while recordings:
        recordings.popitem()[1].destroy()


def _arrays_in(nest: Any) -> list[Any]:
    """List the arrays in nested tuples and dicts, visiting each dict's keys in sorted order."""
    if isinstance(nest, dict):
        nest = tuple(nest[key] for key in sorted(nest))
    if isinstance(nest, tuple):
        return [array for item in nest for array in _arrays_in(item)]
    return [] if nest is None else [nest]
