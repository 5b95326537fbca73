"""Running a service worker's jobs: in a child process, or with `--serial` in the server's own."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from simmaster.errors import SimmasterError, explain
from simmaster.launch.child import ChildError, ChildTimeout, InlineChild, SupervisedChild
from simmaster.service import protocol
from simmaster.service.protocol import BadJob, Overdue, ServiceError
from simmaster.service.shelf import Shelf
from simmaster.wire.codec import WireError, loads

_GRACE_SECONDS = 5.0


class Job(NamedTuple):
    """A job that the server has accepted."""

    client: bytes
    id: int
    worker_id: str
    deadline: float
    """The time is that of `time.monotonic`, which all processes of a machine share."""
    body: bytes


class _JobHandler:
    """Decodes and does jobs. A job that is overdue is abandoned between two gradient steps."""

    def __init__(self, store: Shelf, is_allowed: Callable[[str], bool] = lambda worker_id: True) -> None:
        from simmaster.service.trainers import Trainers  # Unless it is serial, the server needs no torch.

        self._trainers, self._is_allowed, self._closed = Trainers(store), is_allowed, False

    def run(self, job: Job) -> bytes:
        """Do a job, and return the encoded answer or failure."""
        from simmaster.learn.threads import prepare_thread

        try:
            prepare_thread()
            answer = self._trainers.run(job.worker_id, loads(job.body), partial(self._check, job))
            return protocol.encode("answer", id=job.id, **answer)
        except WireError as error:
            return protocol.failure(job.id, BadJob(f"{error}."))
        except Exception as error:
            return protocol.failure(job.id, error if isinstance(error, ServiceError) else explain(error))

    def close(self) -> None:
        self._closed = True

    def _check(self, job: Job) -> None:
        if self._closed:
            raise ServiceError("the service is stopping.")
        if not self._is_allowed(job.worker_id):
            raise ServiceError("its client's key is no longer allowed.")
        if time.monotonic() > job.deadline:
            raise Overdue("its time ran out, so it was abandoned.")


class JobRunner:
    """Runs one worker's jobs in a child process, which starts with the first job and is replaced if it has ended.

    If it is `serial`, it runs them on the caller's thread. One thread calls `run`, and another may call `close`.
    """

    def __init__(self, store: Shelf, serial: bool, is_allowed: Callable[[str], bool]) -> None:
        self._store, self._lock, self._closed = store, threading.Lock(), False
        self._inline = InlineChild(_JobHandler(store, is_allowed)) if serial else None
        self._child: SupervisedChild | None = None

    def run(self, job: Job) -> bytes:
        """Return a job's encoded answer or failure. A process that cannot even abandon an overdue job is killed."""
        name = f"the worker {job.worker_id!r}"
        child = self._running_child(name, self._store)
        try:
            reply: bytes = child.call("run", job, timeout=job.deadline + _GRACE_SECONDS - time.monotonic())
        except ChildError as error:
            child.kill()
            cause = "it was stuck past the job's deadline" if isinstance(error, ChildTimeout) else error
            raise ServiceError(f"{name} has ended, so this job's trainer will start anew: {cause}") from None
        return reply

    def close(self) -> None:
        """Abandon the job under way, and refuse any more."""
        with self._lock:
            self._closed = True
            if child := self._inline or self._child:
                child.kill()

    def _running_child(self, name: str, store: Shelf) -> SupervisedChild | InlineChild:
        with self._lock:
            if self._closed:
                raise ServiceError("the service is stopping.")
            if self._inline is not None:
                return self._inline
            if self._child is not None and self._child.wait():
                self._child.kill()
                self._child = None
            try:
                self._child = self._child or SupervisedChild(name, lambda parent: _JobHandler(store))
            except (OSError, SimmasterError) as error:
                raise ServiceError(f"{name} could not be started: {error}") from None
            return self._child
