"""`LearnerHandle`: runs a learner on a background thread, passing batches in and weights and metrics out."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import torch

from simmaster.learn.collectives import RankBatches
from simmaster.learn.core_sharing import Threads
from simmaster.learn.threads import prepare_thread, take_own_stream, wait_for_stream
from simmaster.live import Live
from simmaster.policy.cuda import captures
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.stopwatch import Stopwatch

_MOST_UNREPORTED = 10_000


class AnyLearner(Protocol):
    """The interface of a learner, which trains one policy from batches. It has no thread, socket or file."""

    policy: Policy
    updates: int
    steps: int
    """The number of steps that it has learned from."""
    skipped: int
    """The number of the run's other steps, which its schedules count too."""
    path: str
    """What computed its latest update, such as `torch` or `kernels`."""

    @property
    def update(self) -> Callable[..., dict[str, float]]:
        """Learn from a batch and return the metrics. The second argument is called before each gradient step."""

    def acting_weights(self) -> Any:
        """Return a copy of the weights, in the form that the code which chooses actions loads."""

    def state_dict(self) -> Tensors:
        """Return a CPU copy of the training state: weights, statistics, the optimiser's state and counters."""

    def load_state_dict(self, state: Tensors) -> None:
        """Restore a `state_dict`."""


class Published(NamedTuple):
    """A learner's `acting_weights` after `version` batches."""

    version: int
    weights: Any


class LearnerHandle(Live):
    """Runs a learner on its own thread: `submit` batches, then collect weights, snapshots and metrics.

    Only the newest weights are held, unless acting has an `exact_lag` of so many batches, as in a deterministic run.
    A frozen policy's thread is never started.
    """

    _live = ("learner", "batches", "latest_metrics")

    def __init__(
        self, learner: AnyLearner, choose_threads: Threads = lambda step, waiting: 1, exact_lag: int | None = None
    ) -> None:
        self.learner, self.policy = learner, learner.policy
        self.thread = threading.Thread(target=self._run, name="simmaster-learner", daemon=True)
        self.error: BaseException | None = None
        self.updates = learner.updates
        """The number of updates in the published weights, over all resumes. A replay buffer gives many for a batch."""
        self.submitted = self.batches = learner.updates
        """Running counts of the batches submitted, and of those learned from and published."""
        self.busy = Stopwatch()
        self.resources = ExitStack()
        """The learner's resources, which its thread closes when it ends."""
        self._choose_threads, self._device = choose_threads, learner.policy.device
        self._on_update: Callable[[], None] = lambda: None
        self._withholding = Stopwatch()
        self._jobs: queue.SimpleQueue[tuple[Any, int] | Callable[[], None] | None] = queue.SimpleQueue()
        self._weights = deque[Published](maxlen=1 if exact_lag is None else None)
        self._recent = deque[Published](maxlen=0 if exact_lag is None else exact_lag + 1)  # Kept even once taken.
        self.latest_metrics: dict[str, float] = {}
        """The last update's metrics. A deterministic run restores them on a resume, since it may not update again."""
        self._metrics = deque[dict[str, float]](maxlen=_MOST_UNREPORTED)
        self._stopping, self._gradient_steps, self._dropped, self._waits = False, 0, 0, 0

    @property
    def backlog(self) -> int:
        """The number of batches that have been submitted and not yet learned from."""
        return self.submitted - self.batches - self._dropped

    @property
    def learned_steps(self) -> int:
        return self.learner.steps

    @property
    def path(self) -> str:
        return self.learner.path

    def restore(self, state: Tensors, run_steps: int) -> None:
        """Load a learner state that was saved after `run_steps` environment steps. Call this before `start`."""
        self.learner.load_state_dict(state)
        self.learner.skipped = max(0, run_steps - self.learner.steps)
        self.submitted = self.batches = self.updates = self.learner.updates

    def start(self, on_update: Callable[[], None], withholding: Stopwatch) -> None:
        """Start the thread. It calls `on_update` after each batch. `withholding` times the actors' waits for it."""
        self._on_update, self._withholding = on_update, withholding
        self.thread.start()

    def submit(self, batch: Any, steps_elsewhere: int = 0) -> None:
        """Queue a batch. `steps_elsewhere`, the run's other steps since the last batch, advances schedules too."""
        self.submitted += 1
        self._jobs.put((batch, steps_elsewhere))

    def take_weights(self, up_to: int | None = None) -> Published | None:
        """Return the newest weights published since the last call, if any, but none beyond the version `up_to`."""
        newest = None
        while self._weights and (up_to is None or self._weights[0].version <= up_to):
            newest = self._weights.popleft()
        return newest

    def take_metrics(self) -> list[dict[str, float]]:
        """Return the metrics of each update since the last call."""
        return [self._metrics.popleft() for _ in range(len(self._metrics))]

    def snapshot(self) -> Future[Tensors]:
        """Return a future of the learner's state between two updates. It never resolves if the thread ends first."""
        future = Future[Tensors]()
        if self.thread.is_alive():
            self._queue_snapshot(future)
        else:
            future.set_result(self.snapshot_now())
        return future

    def snapshot_now(self) -> Tensors:
        """Return a copy of the learner's state, made on the calling thread. No update may be running."""
        return self.learner.state_dict()

    def planned_threads(self) -> list[int]:
        """Return the threads for each of an update's first gradient steps, in a run where timing does not choose."""
        return [self._choose_threads(step, False) for step in range(1000)]

    def after_backlog(self, call: Callable[[], None]) -> None:
        """Have the thread make a call after the batches submitted so far, unless it ends first."""
        self._jobs.put(call)

    def live_state(self) -> dict[str, Any]:
        """Return what a deterministic run needs beyond a snapshot. There must be no backlog."""
        on_gpu = torch.cuda.get_rng_state(self._device) if self._device.type == "cuda" else None
        generators = torch.get_rng_state(), on_gpu  # The user's loss may draw from these.
        return super().live_state() | {"weights": list(map(tuple, self._recent)), "generators": generators}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        super().load_live_state(state)
        self.submitted = self.batches
        self._recent.extend(map(Published._make, state["weights"]))
        self._weights.extend(self._recent)
        on_cpu, on_gpu = state["generators"]
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, self._device)

    def heartbeat(self) -> object:
        """Return a value for the watchdog, which stays the same between calls only during one gradient step."""
        return (self.batches, self._gradient_steps, self._waits) if self.busy.running else object()

    def keep_waiting(self) -> bool:
        """Tell the watchdog that the learner is waiting for something, and return false if it should stop."""
        self._waits += 1
        return not self._stopping

    def stop(self, drain: bool = False) -> None:
        """Ask the thread to end after the current update, or with `drain` after all the queued batches."""
        self._stopping = not drain
        self._jobs.put(None)

    def _queue_snapshot(self, future: Future[Tensors]) -> None:
        self.after_backlog(lambda: future.set_result(self.snapshot_now()))

    def _run(self) -> None:
        try:
            prepare_thread()
            take_own_stream(self._device)
            try:
                self._work()
            finally:
                captures.allow()
                self.resources.close()
                wait_for_stream(self._device)  # Another thread reads the weights for the last checkpoint.
        except BaseException as error:
            self.error = error

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None and not self._stopping:
            if callable(job):
                job()
            else:
                self._learn(*job)

    def _learn(self, batch: Any, steps_elsewhere: int, *ranks: RankBatches) -> None:
        self._gradient_steps = 0
        with self.busy:
            captures.hold_off(self._device)
            metrics = self.learner.update(batch, self._before_step, *ranks)
            captures.allow()
            self.latest_metrics = metrics | {"updates": self.learner.updates}
            self._metrics.append(self.latest_metrics)
            self._publish()
        self.learner.skipped += steps_elsewhere
        self.updates = self.learner.updates
        self.batches += 1  # This comes after the weights, so that the clients whom it releases get them.
        self._on_update()

    def _publish(self) -> None:
        weights = self.learner.acting_weights()
        wait_for_stream(self._device)  # On a GPU, the thread that acts has a stream of its own.
        self._recent.append(published := Published(self.batches + 1, weights))
        self._weights.append(published)

    def _before_step(self) -> None:
        captures.hold_off(self._device)
        if self._device.type == "cpu":
            threads = self._choose_threads(self._gradient_steps, self._withholding.running)
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)
        self._gradient_steps += 1
