"""`RankLearnerHandle`: the learner thread for data-parallel training, which makes its rank's collective calls."""

import queue
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from simmaster.learn.collectives import Collectives, RankBatches
from simmaster.learn.core_sharing import Threads
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.policy.tensors import Tensors
from simmaster.segments import Segments

_ROUND_SECONDS = 0.2


class StatusSync(Protocol):
    """The interface for exchanging status between ranks, each time that they compare their batch sizes."""

    @property
    def is_spent(self) -> bool:
        """Whether this rank will submit no more batches."""

    def status(self, last: bool) -> Any:
        """Return this rank's status as plain data. `last` is true for the final exchange before stopping."""

    def receive(self, statuses: list[Any]) -> None:
        """Process the statuses of all the ranks, given in rank order."""


class RankLearnerHandle(LearnerHandle):
    """Updates in step with the other ranks. One thread makes all collective calls, as gloo needs them in order.

    The ranks meet in *rounds*: as soon as each has a batch, and otherwise a few times a second. So no call waits
    long for a rank that is alive, however slow its simulators are. There is an update if all have a batch.
    """

    sync: StatusSync  # It must be set before `start`.

    def __init__(self, learner: Learner, choose_threads: Threads, collectives: Collectives) -> None:
        super().__init__(learner, choose_threads)
        self.all_spent = False
        """Whether every rank has used up its share of the steps."""
        self._collectives, self._snapshots = collectives, deque[Future[Tensors]]()

    def _queue_snapshot(self, future: Future[Tensors]) -> None:
        # It is taken at the next round, not queued behind a batch, which may wait for another rank for ever.
        self._snapshots.append(future)

    def _work(self) -> None:
        segments, elsewhere = None, 0
        while True:
            while self._snapshots:
                self._snapshots.popleft().set_result(self.snapshot_now())
            if segments is None:
                segments, elsewhere = self._next_batch()
            ours = {
                "rows": segments.rows if segments else 0,
                "segments": len(segments.state) if segments else 0,
                "elsewhere": elsewhere,
                "spent": self.sync.is_spent,  # Read first, so that the status then has all the steps.
                "stopping": self._stopping,
                "status": self.sync.status(last=False),
            }
            by_rank = self._collectives.gather(ours)
            found = {key: [each[key] for each in by_rank] for key in ours}
            self.sync.receive(found["status"])
            self.all_spent = all(found["spent"])
            if any(found["stopping"]):
                self.sync.receive(self._collectives.gather(self.sync.status(last=True)))
                return
            if segments and all(found["rows"]):
                ranks = RankBatches(found["rows"], found["segments"], self._collectives)
                self._learn(segments, sum(found["elsewhere"]), ranks)
                segments = None
            elif segments and any(found["spent"]):  # At the very end, one rank may have a batch more than another.
                self._dropped += 1
                segments = None
                self._on_update()

    def _next_batch(self) -> tuple[Segments | None, int]:
        with suppress(queue.Empty):
            if not self._stopping and isinstance(job := self._jobs.get(timeout=_ROUND_SECONDS), tuple):
                return job
        return None, 0
