"""Where a worker's jobs are done: in a process of its own, or in the server's."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from simmaster.errors import SimmasterError, explain
from simmaster.launch.process import Process, start_with_pipe
from simmaster.service import protocol
from simmaster.service.protocol import BadJob, Overdue, ServiceError
from simmaster.service.shelf import Shelf
from simmaster.wire.codec import WireError, dumps, loads

_GRACE_SECONDS = 5.0


class Job(NamedTuple):
    """A job that the server has accepted."""

    client: bytes
    id: int
    worker_id: str
    deadline: float
    """By `time.monotonic`, which all processes of a machine share."""
    body: bytes


class Runner(Protocol):
    """One thread runs jobs, and another may close it."""

    def run(self, job: Job) -> bytes:
        """The answer, or the failure."""

    def close(self) -> None:
        """Abandon the job under way, and refuse any more."""


class Here:
    """Runs jobs on the caller's thread. One that is overdue is abandoned between two gradient steps."""

    def __init__(self, shelf: Shelf, is_allowed: Callable[[str], bool] = lambda worker_id: True) -> None:
        from simmaster.service.trainers import Trainers  # Unless it is serial, the server needs no torch.

        self._trainers, self._is_allowed, self._closed = Trainers(shelf), is_allowed, False

    def run(self, job: Job) -> bytes:
        """See `Runner`."""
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
        """See `Runner`."""
        self._closed = True

    def _check(self, job: Job) -> None:
        if self._closed:
            raise ServiceError("the service is stopping.")
        if not self._is_allowed(job.worker_id):
            raise ServiceError("its client's key is no longer allowed.")
        if time.monotonic() > job.deadline:
            raise Overdue("its time ran out, so it was abandoned.")


class Apart:
    """Runs jobs in a process that starts with the first, and is replaced if it has ended."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._lock, self._closed = shelf, threading.Lock(), False
        self._child: tuple[Process, Connection] | None = None

    def run(self, job: Job) -> bytes:
        """See `Runner`. If the process cannot even abandon an overdue job, it is killed."""
        process, pipe = self._living(job.worker_id)
        limit = job.deadline + _GRACE_SECONDS
        executioner = threading.Timer(limit - time.monotonic(), process.kill)
        executioner.start()
        try:
            pipe.send_bytes(dumps(job._replace(body=b"")))
            pipe.send_bytes(job.body)
            return pipe.recv_bytes()
        except (EOFError, OSError):
            process.wait(_GRACE_SECONDS)
            process.kill()
            pipe.close()
            cause = "it was stuck past the job's deadline" if time.monotonic() > limit else process.failure
            raise ServiceError(
                f"{process.name} has ended, so this job's trainer will start anew: {cause or 'it was stopped'}"
            ) from None
        finally:
            executioner.cancel()

    def close(self) -> None:
        """See `Runner`."""
        with self._lock:
            self._closed = True
            if self._child is not None:
                self._child[0].kill()

    def _living(self, worker_id: str) -> tuple[Process, Connection]:
        with self._lock:
            if self._closed:
                raise ServiceError("the service is stopping.")
            if self._child is not None and self._child[0].wait():
                self._child[0].kill()
                self._child[1].close()
                self._child = None
            try:
                self._child = self._child or start_with_pipe(f"the worker {worker_id!r}", partial(_serve, self._shelf))
            except (OSError, SimmasterError) as error:
                raise ServiceError(f"the worker {worker_id!r} could not be started: {error}") from None
            return self._child


def _serve(shelf: Shelf, pipe: Connection) -> None:
    here = Here(shelf)
    with suppress(EOFError):
        while True:
            pipe.send_bytes(here.run(Job(*loads(pipe.recv_bytes()))._replace(body=pipe.recv_bytes())))
