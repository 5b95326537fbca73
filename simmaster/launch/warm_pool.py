"""Processes that outlive a job, and wait a while for the next."""

import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from simmaster.errors import SimmasterError
from simmaster.launch.pickling import pickle_for_child
from simmaster.launch.process import Process, start_with_pipe, stop_all

PATIENCE_SECONDS = 60.0
_LOOK_SECONDS = 0.1
_RESTING_SECONDS = 2.0


class WarmWorker:
    """The child's side. Each job is called with it."""

    def __init__(self, parent: Connection) -> None:
        self.kept: Any = None
        """Whatever one job leaves for the next."""
        self._parent, self._next_look = parent, 0.0

    def is_called(self) -> bool:
        """Whether the parent wants the job to return. It is cheap to ask often."""
        if (now := time.monotonic()) < self._next_look:
            return False
        self._next_look = now + _LOOK_SECONDS
        return self._parent.poll()

    def serve(self) -> None:
        """Run one job after another. None in place of a job asks for the files imported, for `WarmPool._is_fit`."""
        while self._parent.poll(PATIENCE_SECONDS):
            if (job := self._parent.recv()) is None:
                files = (
                    vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType
                )
                self._parent.send([file for file in files if isinstance(file, str) and Path(file).is_file()])
            else:
                pickle.loads(job)(self)
        raise SimmasterError(f"it has had no master for {PATIENCE_SECONDS:g} s.")


class WarmPool:
    """The parent's side: it starts a process only if none that is fit is resting."""

    def __init__(self) -> None:
        self._resting: list[Process] = []
        self._pipes: dict[Process, Connection] = {}
        self._began: dict[Process, float] = {}

    def start(self, name: str, job: Callable[[WarmWorker], object]) -> Process:
        """Give the job to a resting process, or to a new one. Hand that back with `rest` or `stop`."""
        order = pickle_for_child(job)
        while self._resting and not self._is_fit(self._resting[0]):
            self.stop(self._resting[:1])
        if self._resting:
            process = self._resting.pop(0)
        else:
            began, (process, pipe) = time.time(), start_with_pipe(name, _serve)
            self._pipes[process], self._began[process] = pipe, began
        with suppress(OSError):  # One that has just ended is reported by `wait`.
            self._pipes[process].send(order)
        return process

    def rest(self, process: Process) -> None:
        """Ask a process to leave its job, and keep it for the next."""
        self._resting.append(process)
        with suppress(OSError):
            self._pipes[process].send(None)

    def stop(self, processes: list[Process]) -> None:
        """End these."""
        stop_all(processes)
        self._resting = [process for process in self._resting if process not in processes]
        for process in processes:
            self._pipes.pop(process).close()
            del self._began[process]

    def close(self) -> None:
        """End all that are resting. It can still be used."""
        self.stop(self._resting)

    def _is_fit(self, process: Process) -> bool:
        """Whether it has come to rest, and no file that it has imported has changed since it began."""
        with suppress(OSError, EOFError):
            if not process.wait() and (pipe := self._pipes[process]).poll(_RESTING_SECONDS):
                return all(Path(file).stat().st_ctime < self._began[process] for file in pipe.recv())
        return False


def _serve(parent: Connection) -> None:
    WarmWorker(parent).serve()
