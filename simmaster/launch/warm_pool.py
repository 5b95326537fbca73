"""`WarmPool`: worker processes that are reused between jobs, because they are slow to start."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from simmaster.launch.child import CallPipe, ChildError, SupervisedChild
from simmaster.launch.pickling import pickle_for_child
from simmaster.launch.process import stop_all

PATIENCE_SECONDS = 60.0
_RETURN_SECONDS = 2.0


class WarmWorker:
    """Runs jobs inside a `WarmPool` process. Each job receives it as its argument."""

    def __init__(self, parent: CallPipe) -> None:
        self.kept: Any = None
        """Whatever one job leaves for the next."""
        self._parent = parent

    def should_return(self) -> bool:
        """Return whether the parent wants the job to return."""
        return self._parent.has_message()

    def run(self, job: Callable[["WarmWorker"], object]) -> None:
        job(self)

    def imported_files(self) -> list[str]:
        files = (vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType)
        return [file for file in files if isinstance(file, str) and Path(file).is_file()]


class WarmPool:
    """Gives jobs to idle worker processes, or to new ones if none can be reused."""

    def __init__(self) -> None:
        self._idle: list[SupervisedChild] = []

    def start(self, name: str, job: Callable[[WarmWorker], object]) -> SupervisedChild:
        """Start a job, and return its process. The caller must `release` or stop the process."""
        request = pickle_for_child(("run", job))
        while self._idle and not self._is_reusable(self._idle[0]):
            self._idle.pop(0).close()
        child = self._idle.pop(0) if self._idle else SupervisedChild(name, WarmWorker, PATIENCE_SECONDS)
        child.send(request)
        return child

    def release(self, child: SupervisedChild) -> None:
        """Ask a process to return from its job, and keep it for the next."""
        self._idle.append(child)
        child.submit("imported_files")  # Any call makes `WarmWorker.should_return` true.

    def close(self) -> None:
        """End the idle processes. The pool can still be used."""
        stop_all(self._idle)
        self._idle = []

    def _is_reusable(self, child: SupervisedChild) -> bool:
        """Return whether a process has returned from its last job, and no file that it imported has changed."""
        with suppress(OSError, ChildError):
            if not child.wait() and (files := child.poll(_RETURN_SECONDS)) is not None:
                return all(Path(file).stat().st_ctime < child.start_time for file in files)
        return False
