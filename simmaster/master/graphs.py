"""Replaying a network's kernels from CUDA graphs, since launching them one by one takes longer than they run."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from simmaster.policy.staging import Staging
from simmaster.policy.tensors import as_tensor
from simmaster.wire.nests import map_arrays

BATCH_SIZES = (16, 32, 64, 128, 256, 512, 1024)
"""A graph has fixed shapes, so a batch is padded to the next of these. A larger one needs no graph."""


class _Graph(NamedTuple):
    inputs: Any
    replay: Callable[[], Any]


class Graphs:
    """Calls `function` on nests of arrays that all have the same number of rows, which must not affect each other.

    Each padded size is recorded when it first comes. Off a GPU the padding is the same, and a replay is a call.
    """

    def __init__(self, function: Callable[..., Any], staging: Staging) -> None:
        self._function, self._staging = function, staging
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def __call__(self, *arguments: Any) -> Any:
        """Its results as tensors, which the next call may overwrite."""
        arrays = _arrays_in(arguments)
        rows = len(arrays[0])
        if rows > BATCH_SIZES[-1]:
            return self._function(*self._staging.upload(arguments))
        size = next(size for size in BATCH_SIZES if size >= rows)
        if (key := (size, *(argument is None for argument in arguments))) not in self._graphs:
            self._graphs[key] = self._build(arguments, size)
        graph = self._graphs[key]
        for array, tensor in zip(arrays, _arrays_in(graph.inputs), strict=True):
            self._staging.send(array, tensor[:rows])
        return map_arrays(lambda tensor: tensor[:rows], graph.replay())

    def _build(self, arguments: Any, size: int) -> _Graph:
        """Padding is always some earlier real row, since zeros may not be in the space."""
        device = self._staging.device
        inputs = map_arrays(lambda array: as_tensor(np.repeat(array[:1], size, 0)).to(device), arguments)
        call = partial(self._function, *inputs)
        return _Graph(inputs, _recorded(call, device) if device.type == "cuda" else call)


def _recorded(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    if stream == torch.cuda.default_stream(device):  # That one cannot record. The master's own can.
        stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.default_stream(device))
    with torch.cuda.stream(stream):
        call()  # cuDNN and cuBLAS choose their kernels and take their workspaces.
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # The learner goes on.
                outputs = call()
        except RuntimeError as error:
            logging.getLogger("simmaster").warning("acting will be slower, since a CUDA graph failed: %s", error)
            return call

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


def _arrays_in(nest: Any) -> list[Any]:
    """In an order that does not depend on that of a dict's keys."""
    if isinstance(nest, dict):
        nest = tuple(nest[key] for key in sorted(nest))
    if isinstance(nest, tuple):
        return [array for item in nest for array in _arrays_in(item)]
    return [] if nest is None else [nest]
