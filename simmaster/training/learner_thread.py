"""The thread on which a learner works beside acting."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import torch

from simmaster.learn.learner import Learner
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.segments import Segments
from simmaster.training.sharing import CoreSharing
from simmaster.training.stopwatch import Stopwatch
from simmaster.training.threads import prepare_thread


class LearnerThread(threading.Thread):
    """Learns from batches in the order given. After each it calls `publish`, then `on_update`.

    `free_cores` says how many cores nothing else needs just now.
    """

    def __init__(self, learner: Learner, publish: Callable[[Policy, int], None], free_cores: Callable[[], int]) -> None:
        super().__init__(name="simmaster-learner", daemon=True)
        self.learner = learner
        self.error: BaseException | None = None
        self.metrics: deque[dict[str, float]] = deque()
        """One entry for each update, until someone takes it."""
        self.updates = 0
        """Updates finished and published."""
        self.busy = Stopwatch()
        self.on_update: Callable[[], None] = lambda: None
        self._publish, self._free_cores = publish, free_cores
        self._jobs: queue.SimpleQueue[Segments | Future[Tensors] | None] = queue.SimpleQueue()
        self._stopping = False
        self._step_began: float | None = None
        self._sharing = CoreSharing()

    def submit(self, segments: Segments) -> None:
        """Queue a batch."""
        self._jobs.put(segments)

    def snapshot(self) -> Future[Tensors]:
        """The learner's state, taken between two updates."""
        future: Future[Tensors] = Future()
        self._jobs.put(future)
        return future

    def stop(self) -> None:
        """End after the current update, dropping the batches that wait."""
        self._stopping = True
        self._jobs.put(None)

    def run(self) -> None:
        """Work through the queue."""
        try:
            prepare_thread()
            while (job := self._jobs.get()) is not None and not self._stopping:
                if isinstance(job, Future):
                    job.set_result(self.learner.state_dict())
                else:
                    self._learn(job)
        except BaseException as error:
            self.error = error

    def _learn(self, segments: Segments) -> None:
        self._step_began = None
        with self.busy:
            self.metrics.append(self.learner.update(segments, self._before_step))
            self._publish(self.learner.policy, self.learner.updates)
        self.updates += 1  # After the weights, so that the clients whom this releases get them.
        self.on_update()

    def _before_step(self) -> None:
        now, threads = time.monotonic(), torch.get_num_threads()
        if self._step_began is not None:
            self._sharing.note(threads, now - self._step_began)
        self._step_began = now
        if (chosen := self._sharing.threads(self._free_cores())) != threads:
            torch.set_num_threads(chosen)
