"""The trainer service's worker pool: a job queue and a process per `worker_id`, or one thread with `--serial`."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from simmaster.errors import SimmasterError, explain
from simmaster.launch.child import ChildError, ChildTimeout, InlineChild, SupervisedChild
from simmaster.service import protocol
from simmaster.service.protocol import BadJob, Overdue, ServiceError
from simmaster.service.store import TrainerStore
from simmaster.wire.codec import WireError, loads

_MOST_QUEUED = 64
_MOST_QUEUED_BYTES = 1 << 30
_log = logging.getLogger("simmaster")

_GRACE_SECONDS = 5.0


class Job(NamedTuple):
    client: bytes
    id: int
    worker_id: str
    deadline: float
    """A time of `time.monotonic`, which all processes of a machine share."""
    body: bytes


Deliver = Callable[[Job, bytes], None]


class Limits(NamedTuple):
    serial: bool
    workers: int
    idle_seconds: float


class Workers:
    """The worker pool, used from one thread. Each job's reply is passed to `deliver`, on its worker's thread.

    `is_allowed` says whether the client behind a `worker_id` may still have work done.
    """

    def __init__(
        self, limits: Limits, store: TrainerStore, deliver: Deliver, is_allowed: Callable[[str], bool]
    ) -> None:
        self._limits, self._store, self._deliver, self._is_allowed = limits, store, deliver, is_allowed
        self._workers: dict[str, _JobThread] = {}
        if limits.serial:  # Importing torch takes seconds, which no client should have to wait for a welcome.
            self._start("")

    def submit(self, job: Job) -> None:
        """Queue a job, or raise a `ServiceError` if there is no room."""
        name = "" if self._limits.serial else job.worker_id
        if sum(sum(worker.jobs) for worker in self._workers.values()) + len(job.body) > _MOST_QUEUED_BYTES:
            raise ServiceError(f"the queues are full: they hold {_MOST_QUEUED_BYTES >> 20:,} MiB of jobs at most.")
        worker = self._workers.get(name) or self._start(name)
        if len(worker.jobs) >= _MOST_QUEUED:
            raise ServiceError(f"the worker's queue is full: it holds {_MOST_QUEUED} jobs at most.")
        worker.submit(job)

    def free_idle(self) -> None:
        since = time.monotonic() - self._limits.idle_seconds
        for name in [name for name, worker in self._workers.items() if not worker.jobs and worker.used < since]:
            self._workers.pop(name).close()

    def drop_revoked(self) -> None:
        """Abandon the jobs of clients that are no longer allowed."""
        if not self._limits.serial:  # A serial worker is everyone's, and checks before each gradient step.
            for name in [name for name in self._workers if not self._is_allowed(name)]:
                self._workers.pop(name).close()

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _start(self, name: str) -> "_JobThread":
        if len(self._workers) >= self._limits.workers:
            if not (idle := {other: worker.used for other, worker in self._workers.items() if not worker.jobs}):
                raise ServiceError(f"all {len(self._workers)} workers are busy. Raise the service's --workers.")
            self._workers.pop(oldest := min(idle, key=idle.__getitem__)).close()
            _log.warning("the worker %r was ended to make room, so its next job will be slow. Raise --workers.", oldest)
        worker = self._workers[name] = _JobThread(self._store, self._limits.serial, self._deliver, self._is_allowed)
        worker.start()
        return worker


class _JobThread(threading.Thread):
    """A worker's thread, which runs queued jobs in a child process, started on demand and replaced if it dies."""

    def __init__(self, store: TrainerStore, serial: bool, deliver: Deliver, is_allowed: Callable[[str], bool]) -> None:
        super().__init__(name="simmaster-worker", daemon=True)
        self.jobs: list[int] = []
        """The size of each job that waits or is under way."""
        self.used = time.monotonic()
        self._store, self._deliver, self._lock, self._closed = store, deliver, threading.Lock(), False
        self._child: SupervisedChild | InlineChild | None = None
        if serial:
            self._child = InlineChild(_JobHandler(store, is_allowed))
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def submit(self, job: Job) -> None:
        self.jobs.append(len(job.body))
        self._queue.put(job)

    def close(self) -> None:
        """Abandon every job."""
        with self._lock:
            self._closed = True
            if self._child is not None:
                self._child.kill()
        self._queue.put(None)
        self.join()

    def run(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        if (job := self._queue.get()) is None:
            return False
        try:
            if time.monotonic() > job.deadline:
                raise Overdue("its time ran out while it waited.")
            reply = self._run_job(job)
        except ServiceError as error:
            reply = protocol.failure(job.id, error)
        except Exception as error:  # Out of threads or files, say. The jobs behind it must still be answered.
            reply = protocol.failure(job.id, ServiceError(f"the service failed: {error!r}"))
        self.used = time.monotonic()
        self.jobs.pop(0)
        self._deliver(job, reply)
        return True

    def _run_job(self, job: Job) -> bytes:
        """Run a job and return its encoded reply. Kill the child process if it is stuck past the job's deadline."""
        name, store = f"the worker {job.worker_id!r}", self._store
        with self._lock:
            if self._closed:
                raise ServiceError("the service is stopping.")
            if isinstance(self._child, SupervisedChild) and self._child.wait():
                self._child.kill()
                self._child = None
            try:
                self._child = child = self._child or SupervisedChild(name, lambda parent: _JobHandler(store))
            except (OSError, SimmasterError) as error:
                raise ServiceError(f"{name} could not be started: {error}") from None
        try:
            timeout = job.deadline + _GRACE_SECONDS - time.monotonic()
            return bytes(child.call("run", job._replace(body=b""), job.body, timeout=timeout))
        except ChildError as error:
            child.kill()
            if isinstance(error, ChildTimeout):
                _log.warning("%s was stuck here:\n%s", name, error)
            cause = "it was stuck past the job's deadline" if isinstance(error, ChildTimeout) else error
            raise ServiceError(f"{name} has ended, so this job's trainer will start anew: {cause}") from None


class _JobHandler:
    """Runs jobs, and encodes their replies. An overdue job is abandoned between gradient steps."""

    def __init__(self, store: TrainerStore, is_allowed: Callable[[str], bool] = lambda worker_id: True) -> None:
        from simmaster.service.trainers import Trainers  # Unless it is serial, the server needs no torch.

        self._trainers, self._is_allowed, self._closed = Trainers(store), is_allowed, False

    def run(self, job: Job, body: bytes) -> bytes:
        from simmaster.learn.threads import prepare_thread

        try:
            prepare_thread()
            answer = self._trainers.run(job.worker_id, loads(body), partial(self._check, job))
            return protocol.encode("answer", id=job.id, **answer)
        except WireError as error:
            return protocol.failure(job.id, BadJob(f"{error}."))
        except Exception as error:
            return protocol.failure(job.id, error if isinstance(error, ServiceError) else explain(error))

    def close(self) -> None:
        self._closed = True
        self._trainers.close()

    def _check(self, job: Job) -> None:
        if self._closed:
            raise ServiceError("the service is stopping.")
        if not self._is_allowed(job.worker_id):
            raise ServiceError("its client's key is no longer allowed.")
        if time.monotonic() > job.deadline:
            raise Overdue("its time ran out, so it was abandoned.")
