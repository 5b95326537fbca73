"""`BatchedPredictor`: tensorpack-style batched inference, for a hand-written master with a model of its own."""

import atexit
import logging
import queue
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from simmaster.master.master import EXIT_SECONDS, SimulatorMaster
from simmaster.spaces.nests import map_arrays, stack

log = logging.getLogger("simmaster")


class _Task(NamedTuple):
    inputs: tuple[Any, ...]
    future: Future[Any]
    callback: Callable[[Future[Any]], object] | None
    caller: threading.Thread


class BatchedPredictor:
    """Calls `fn` on batches of up to `max_batch_size` queued inputs, on a thread that starts at construction.

    `fn` takes one stacked array for each input, and returns an array, or a tuple or dict of them, with a
    row for each. A torch module gets tensors on its own device. Either runs without gradients.
    """

    def __init__(self, fn: Callable[..., Any], max_batch_size: int = 256) -> None:
        if max_batch_size < 1:
            raise ValueError(f"max_batch_size must be at least 1, not {max_batch_size}")
        self.error: BaseException | None = None
        """The first exception from a callback."""
        self._fn, self._max_batch_size = fn, max_batch_size
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._lock, self._stopped = threading.Lock(), False
        self._thread = threading.Thread(target=self._serve, name="simmaster-predictor", daemon=True)
        self._thread.start()
        atexit.register(self._end, EXIT_SECONDS)

    def put_task(self, inputs: Sequence[Any], callback: Callable[[Future[Any]], object] | None = None) -> Future[Any]:
        """Queue one row, `[state]` or `[state, more, ...]`, and return a future of its outputs.

        `callback` gets that future, on the predictor's thread. If it raises, the exception is logged,
        kept in `error` and raised by `stop()`; if a master's hook put the task, it stops that master too.
        """
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"put_task takes a list of inputs, as in put_task([state]), not a {type(inputs).__name__}")
        task = _Task(tuple(map(_as_arrays, inputs)), Future(), callback, threading.current_thread())
        with self._lock:
            if self._stopped:
                raise RuntimeError("the predictor has been stopped")
            self._tasks.put(task)
        return task.future

    def start(self) -> None:
        """Do nothing, for code that expects a thread: the predictor is running already."""

    def stop(self) -> None:
        """Finish the queued tasks, end the thread, and raise the first exception from a callback, if any."""
        atexit.unregister(self._end)
        self._end(None)
        if self.error is not None:
            raise self.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with nullcontext() if error is None else suppress(Exception):  # The exception under way comes first.
            self.stop()

    def _end(self, patience: float | None) -> None:
        with self._lock:
            self._stopped = True
            self._tasks.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(patience)

    def _serve(self) -> None:
        while True:
            waiting = [self._tasks.get()]
            while len(waiting) < self._max_batch_size and not self._tasks.empty():
                waiting.append(self._tasks.get())
            by_shape = defaultdict(list)  # So that one odd state fails alone.
            for task in waiting:
                if task is not None and task.future.set_running_or_notify_cancel():
                    by_shape[_shapes(task.inputs)].append(task)
            for tasks in by_shape.values():
                self._answer(tasks)
            if any(task is None for task in waiting):
                return

    def _answer(self, tasks: list[_Task]) -> None:
        try:
            outputs = self._call(tuple(map(stack, zip(*(task.inputs for task in tasks), strict=True))))
            map_arrays(partial(_check_rows, len(tasks)), outputs)
        except Exception as error:
            for task in tasks:
                task.future.set_exception(error)
        else:
            for row, task in enumerate(tasks):
                task.future.set_result(map_arrays(lambda array, row=row: array[row], outputs))
        for task in tasks:
            self._call_back(task)

    def _call(self, inputs: tuple[Any, ...]) -> Any:
        torch = sys.modules.get("torch")  # If nobody has imported it, `fn` does not use it.
        if torch is None:
            return map_arrays(np.array, _as_tuple(self._fn(*inputs)))
        if isinstance(self._fn, torch.nn.Module):
            weight = next(self._fn.parameters(), torch.zeros(()))
            inputs = map_arrays(lambda array: torch.from_numpy(array).to(weight.device), inputs)
            inputs = map_arrays(lambda each: each.to(weight.dtype) if each.is_floating_point() else each, inputs)
        with torch.no_grad():
            outputs = _as_tuple(self._fn(*inputs))

        def to_array(output: Any) -> Any:
            if torch.is_tensor(output):  # NumPy has no bfloat16.
                output = (output.float() if output.dtype == torch.bfloat16 else output).numpy(force=True)
            return np.array(output)

        return map_arrays(to_array, outputs)

    def _call_back(self, task: _Task) -> None:
        try:
            if task.callback is not None:
                task.callback(task.future)
        except BaseException as error:
            if isinstance(task.caller, SimulatorMaster) and not task.caller.stopping:
                task.caller.call_soon(partial(_raise, error))  # It logs the error as it stops.
            elif self.error is None:
                log.exception("a predictor's callback raised")
            self.error = self.error or error


def _as_arrays(value: Any) -> Any:
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        return tuple(map(_as_arrays, value))
    return {key: _as_arrays(item) for key, item in value.items()} if isinstance(value, Mapping) else np.array(value)


def _as_tuple(outputs: Any) -> Any:
    """Convert a list of arrays to a tuple of outputs. Return anything else, such as a list of numbers, unchanged."""
    several = isinstance(outputs, list) and all(getattr(output, "ndim", 0) for output in outputs)
    return tuple(outputs) if several else outputs


def _shapes(nest: Any) -> Any:
    if isinstance(nest, np.ndarray):
        return nest.shape, nest.dtype
    return tuple((key, _shapes(item)) for key, item in (nest.items() if isinstance(nest, dict) else enumerate(nest)))


def _check_rows(rows: int, output: Any) -> None:
    if output.shape[:1] != (rows,):
        raise ValueError(f"the predictor's function was given {rows} rows, but an output has shape {output.shape}")


def _raise(error: BaseException) -> None:
    raise error
