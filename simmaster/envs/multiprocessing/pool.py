"""The workers of a `MultiprocessingEnv`, as its own process sees them."""

import pickle
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from simmaster.envs.multiprocessing.worker import Fault, Table, serve
from simmaster.launch.pickling import pickle_for_child
from simmaster.launch.process import Process, start_with_pipe, stop_all

_WATCH_SECONDS = 0.2


class _PoolWorker(NamedTuple):
    indices: list[int]
    process: Process
    pipe: Connection


class Pool:
    """Calls a method of `share._Share` for many environments at once."""

    def __init__(self, environments: int, size: int) -> None:
        self._workers: list[_PoolWorker] = []
        self.close = weakref.finalize(self, _stop, self._workers)
        """End every worker. It is also called when the pool is collected, and at exit."""
        for number, indices in enumerate(np.array_split(np.arange(environments), size)):
            self._workers.append(_PoolWorker(indices.tolist(), *start_with_pipe(f"worker {number}", serve)))

    def ask(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Each environment's result, by index. An environment's exception is raised once every worker has answered."""
        if not self.close.alive:
            raise RuntimeError("the workers have ended, after a close, a crash or an interrupt; make a new environment")
        dumps = pickle.dumps if method == "step" else pickle_for_child  # Only actions are sure to hold no code.
        shares = [(worker, {i: calls[i] for i in worker.indices if i in calls}) for worker in self._workers]
        requests = [(worker, dumps((method, Table.of(share)))) for worker, share in shares if share]
        try:
            for worker, request in requests:
                with suppress(ConnectionError):  # A worker that has died is reported below.
                    worker.pipe.send_bytes(request)
            answers = [_receive(worker) for worker, _ in requests]
        except BaseException:  # An answer may be half read, so no later one could be trusted.
            self.close()
            raise
        results: dict[int, Any] = {}
        for answer in map(pickle.loads, answers):
            if isinstance(answer, Fault):
                raise _rebuild(answer, method)
            results |= answer.rows()
        return results


def _receive(worker: _PoolWorker) -> bytes:
    with suppress(EOFError, ConnectionError):
        while not worker.pipe.poll(_WATCH_SECONDS):
            if worker.process.wait():  # Its own children may hold the pipe open.
                raise EOFError
        return worker.pipe.recv_bytes()
    worker.process.wait(5)
    first, last = worker.indices[0], worker.indices[-1]
    whose = f"environment {first}" if first == last else f"environments {first} to {last}"
    raise RuntimeError(f"the worker of {whose} has ended: {worker.process.failure}")


def _rebuild(fault: Fault, method: str) -> Exception:
    """The worker's exception if it can be rebuilt here, saying where it came from."""
    origin = f"environment {fault.environment} raised this in its worker, during {method}:\n{fault.traceback}"
    try:
        error: Exception = pickle.loads(fault.pickled or b"")
    except Exception:
        return RuntimeError(origin)
    if type(error).__str__ is BaseException.__str__ and len(error.args) < 2:
        error.args = (f"{error}\n\n{origin}".strip(),)
    else:
        error.add_note(origin)
    return error


def _stop(workers: list[_PoolWorker]) -> None:
    stop_all(worker.process for worker in workers)
    for worker in workers:
        worker.pipe.close()
