"""Capturing a call as a CUDA graph, and `RecordedCalls`, which replays the calls of a function that keep coming."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from simmaster.errors import RunError
from simmaster.policy.cuda import captures
from simmaster.spaces.nests import map_arrays

PLAIN_CALLS = 16
"""The number of calls with one layout of arguments after which it is worth a capture."""
_MOST_LAYOUTS = 4  # Each recording keeps a copy of its arguments.


@dataclass
class GraphRecording:
    """A graph, and the tensors that it reads and writes. Until it is captured there are only the inputs."""

    inputs: Any
    outputs: Any = None
    graph: torch.cuda.CUDAGraph | None = None

    def capture(
        self, function: Callable[..., Any], device: torch.device, pool: Any = None, patience: float | None = None
    ) -> Any:
        """Call `function` on the inputs, capture the same call, which runs nothing, and return the first's results.

        There is no capture if other threads hold it off for more than `patience` seconds. Graphs that are never
        replayed at once may share a `pool` of memory.
        """
        stream = ours = torch.cuda.current_stream(device)
        if stream == torch.cuda.default_stream(device):  # That one cannot capture.
            stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
            stream.wait_stream(ours)
        with torch.cuda.stream(stream):
            results = function(*self.inputs)  # cuDNN and cuBLAS choose their kernels and take their workspaces.
            with captures.alone(patience) as is_alone:
                if is_alone:
                    self._capture(partial(function, *self.inputs), stream, pool)
        ours.wait_stream(stream)
        return results

    def replay(self) -> None:
        assert self.graph is not None
        with captures.lock:  # A replay may move the random generator on, which a capture has to itself.
            self.graph.replay()

    def destroy(self) -> None:
        """Free the graph now, even if an exception's traceback still refers to this recording."""
        with captures.lock:
            if self.graph is not None:
                self.graph.reset()
            self.inputs = self.outputs = self.graph = None

    def _capture(self, call: Callable[[], Any], stream: torch.cuda.Stream, pool: Any) -> None:
        """A failure ends the run, because torch may leave its allocator and generator in the middle of the capture."""
        self.graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(self.graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self.outputs = call()
        except Exception as error:
            self.destroy()
            raise RunError(
                f"capturing a CUDA graph failed: {error.__context__ or error}\n"
                "Torch cannot safely use the GPU after that, so resume the run in a new process."
            ) from error


class GraphRecordings(dict[Hashable, GraphRecording]):
    """Recordings that are destroyed on `close`, or as soon as their `owner` is dropped."""

    def __init__(self, owner: object) -> None:
        super().__init__()
        weakref.finalize(owner, self.close).atexit = False

    def close(self) -> None:
        while self:
            self.popitem()[1].destroy()


class RecordedCalls:
    """Calls functions of nested tensors on a GPU, and replays a CUDA graph for each layout of arguments that recurs.

    A function may change lasting tensors in place, as an optimiser does. It must not wait for the device, draw random
    numbers or read a Python value that changes. A tensor that is passed in two calls running is copied only once, so
    the caller must not change it between them. `patience` is as in `GraphRecording.capture`.
    """

    def __init__(self, device: torch.device, patience: float | None = None) -> None:
        self._replays = 0
        self._device, self._patience = device, patience
        self._recordings, self._plain_calls = GraphRecordings(self), Counter[Hashable]()
        self._last: tuple[GraphRecording | None, list[Tensor]] = None, []

    @property
    def mostly_replays(self) -> bool:
        """Whether more of the calls so far were replays than were not."""
        return self._replays > self._plain_calls.total()

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`. The arguments' nesting, shapes and dtypes must decide what it launches."""
        key = repr(map_arrays(lambda tensor: (tensor.shape, tensor.dtype), arguments))
        if (recording := self._recordings.get(key)) is not None:
            return self._replay(recording, arrays_in(arguments))
        self._plain_calls[key] += 1
        if self._plain_calls[key] <= PLAIN_CALLS or not self._has_room():
            return function(*arguments)
        pool = next((each.graph.pool() for each in self._recordings.values() if each.graph), None)
        recording = GraphRecording(map_arrays(Tensor.clone, arguments))
        results = recording.capture(function, self._device, pool, self._patience)
        if recording.graph is not None:
            self._recordings[key] = recording
        return _copied(results)  # They may be the recording's inputs, or another stream's memory.

    def close(self) -> None:
        self._last = None, []
        self._recordings.close()

    def _has_room(self) -> bool:
        """A graph keeps its working memory beside that of plain calls. Work that fills the GPU would gain little."""
        if len(self._recordings) >= _MOST_LAYOUTS:
            return False
        return torch.cuda.mem_get_info(self._device)[0] > 2 * torch.cuda.memory_reserved(self._device)

    def _replay(self, recording: GraphRecording, given: list[Tensor]) -> Any:
        own, (last, held) = arrays_in(recording.inputs), self._last
        changed = [index for index, tensor in enumerate(given) if last is not recording or tensor is not held[index]]
        if changed:
            torch._foreach_copy_([own[index] for index in changed], [given[index] for index in changed])
        self._last = recording, given
        self._replays += 1
        recording.replay()
        return _copied(recording.outputs)


def _copied(nest: Any) -> Any:
    """Copy nested tensors. The scalars, which are most of a gradient step's results, take one kernel between them."""
    scalars = [each for each in arrays_in(nest) if not each.dim() and each.dtype == torch.float32]
    copies = dict(zip(map(id, scalars), torch.stack(scalars).unbind(), strict=True)) if scalars else {}
    return map_arrays(lambda tensor: copies[id(tensor)] if id(tensor) in copies else tensor.clone(), nest)


def arrays_in(nest: Any) -> list[Any]:
    """List the arrays in nested tuples and dicts, visiting each dict's keys in sorted order."""
    if isinstance(nest, dict):
        nest = tuple(nest[key] for key in sorted(nest))
    if isinstance(nest, tuple):
        return [array for item in nest for array in arrays_in(item)]
    return [] if nest is None else [nest]
