"""The pool of worker processes behind a `MultiprocessingEnv`: sending them calls and gathering the results."""

import pickle
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from simmaster.envs.multiprocessing.worker import EnvWorker, Fault, Table
from simmaster.launch.child import ChildError, SupervisedChild
from simmaster.launch.pickling import pickle_for_child
from simmaster.launch.process import stop_all


class Pool:
    """Calls a method of `EnvWorker` for many environments at once."""

    def __init__(self, environments: int, size: int) -> None:
        self._workers: dict[SupervisedChild, list[int]] = {}  # The indices of each worker's environments.
        self.close = weakref.finalize(self, stop_all, self._workers)
        """End every worker. It is also called when the pool is collected, and at exit."""
        for number, indices in enumerate(np.array_split(np.arange(environments), size)):
            self._workers[SupervisedChild(f"worker {number}", EnvWorker)] = indices.tolist()

    def ask(self, method: str, calls: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a method with each index's arguments, and return the results by index. Errors wait for all workers."""
        if not self.close.alive:
            raise RuntimeError("the workers have ended, after a close, a crash or an interrupt; make a new environment")
        dumps = pickle.dumps if method == "step" else pickle_for_child  # Only actions are sure to hold no code.
        shares = [(worker, {i: calls[i] for i in indices if i in calls}) for worker, indices in self._workers.items()]
        requests = [(worker, dumps(("answer", method, Table.of(share)))) for worker, share in shares if share]
        try:
            for worker, request in requests:
                worker.send(request)
            answers = [self._receive(worker) for worker, _ in requests]
        except BaseException:  # An answer may be half read, so no later one could be trusted.
            self.close()
            raise
        results: dict[int, Any] = {}
        for answer in map(pickle.loads, answers):
            if isinstance(answer, Fault):
                raise _rebuild(answer, method)
            results |= answer.rows()
        return results

    def _receive(self, worker: SupervisedChild) -> bytes:
        try:
            return worker.receive()
        except ChildError as error:
            first, last = self._workers[worker][0], self._workers[worker][-1]
            which = f"environment {first}" if first == last else f"environments {first} to {last}"
            raise RuntimeError(f"the worker of {which} has ended: {error}") from None


def _rebuild(fault: Fault, method: str) -> Exception:
    """Rebuild a worker's exception with a note of where it came from, or else return a `RuntimeError`."""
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
