"""The thread on which a learner works beside acting."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import torch

from simmaster.learn.collectives import RankBatches
from simmaster.learn.threads import prepare_thread, take_own_stream, wait_for_stream
from simmaster.policy.cuda import captures
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.stopwatch import Stopwatch

_MOST_UNREPORTED = 10_000


class AnyLearner(Protocol):
    """What trains a policy, by gradients or by finite differences."""

    policy: Policy
    updates: int
    steps: int
    skipped: int

    @property
    def update(self) -> Callable[..., dict[str, float]]:
        """Takes its kind of batch, and what to call before each gradient step. Gives the metrics."""

    def state_dict(self) -> Tensors:
        """A copy, on the CPU, of all that learning has changed."""

    def load_state_dict(self, state: Tensors) -> None:
        """The inverse of `state_dict`."""


class LearnerHandle(threading.Thread):
    """Learns from batches in the order given. After each it calls `publish`, then `on_update`.

    `choose_threads` is asked before each gradient step, and told how many steps the update has taken so far.
    """

    def __init__(
        self, learner: AnyLearner, publish: Callable[[Policy, int], None], choose_threads: Callable[[int], int]
    ) -> None:
        super().__init__(name="simmaster-learner", daemon=True)
        self.learner = learner
        self.error: BaseException | None = None
        self.metrics: deque[dict[str, float]] = deque(maxlen=_MOST_UNREPORTED)
        """One entry for each of the latest updates, until someone takes it."""
        self.updates = learner.updates
        """Updates finished and published."""
        self.dropped = 0
        """Batches that will never be learned from."""
        self.busy = Stopwatch()
        self.on_update: Callable[[], None] = lambda: None
        self._publish, self._choose_threads = publish, choose_threads
        self._jobs: queue.SimpleQueue[tuple[Any, int] | Future[Tensors] | None] = queue.SimpleQueue()
        self._stopping, self._gradient_steps = False, 0
        self._device = learner.policy.device

    def submit(self, batch: Any, steps_elsewhere: int = 0) -> None:
        """Queue a batch, and the count of the run's steps since the last one that are not in it."""
        self._jobs.put((batch, steps_elsewhere))

    def snapshot(self) -> Future[Tensors]:
        """The learner's state, taken between two updates."""
        future: Future[Tensors] = Future()
        self._jobs.put(future)
        return future

    def progress(self) -> object:
        """Something that changes with each gradient step, and all the time while there is no work."""
        return (self.updates, self._gradient_steps) if self.busy.running else object()

    def stop(self, drain: bool = False) -> None:
        """End after the current update, or with `drain` after the batches that wait."""
        self._stopping = not drain
        self._jobs.put(None)

    def run(self) -> None:
        """Work through the queue."""
        try:
            prepare_thread()
            take_own_stream(self._device)
            try:
                self._work()
            finally:
                captures.allow()
                wait_for_stream(self._device)  # Another thread reads the weights for the last checkpoint.
        except BaseException as error:
            self.error = error

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None and not self._stopping:
            if isinstance(job, Future):
                job.set_result(self.learner.state_dict())
            else:
                self._learn(*job)

    def _learn(self, batch: Any, steps_elsewhere: int, *joint: RankBatches) -> None:
        self._gradient_steps = 0
        with self.busy:
            self._hold_off_captures()
            metrics = self.learner.update(batch, self._before_step, *joint)
            captures.allow()
            self.metrics.append(metrics | {"updates": self.learner.updates})
            self._publish(self.learner.policy, self.learner.updates)
        self.learner.skipped += steps_elsewhere
        self.updates += 1  # After the weights, so that the clients whom this releases get them.
        self.on_update()

    def _hold_off_captures(self) -> None:
        if self._device.type == "cuda":
            captures.hold_off()

    def _before_step(self) -> None:
        self._hold_off_captures()
        if (threads := self._choose_threads(self._gradient_steps)) != torch.get_num_threads():
            torch.set_num_threads(threads)
        self._gradient_steps += 1
