"""The learner handle of one rank among several, whose thread also makes all of that rank's collective calls."""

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


class News(Protocol):
    """Whatever else the ranks have to tell each other in each round."""

    @property
    def is_spent(self) -> bool:
        """Whether this rank will submit no more batches."""

    def tell(self, last: bool) -> Any:
        """Return this rank's news, as plain data."""

    def hear(self, everyones: list[Any]) -> None:
        """Take the news of every rank, in order."""


class RankLearnerHandle(LearnerHandle):
    """Updates together with the other ranks. One thread makes every call, since gloo mixes up calls out of order.

    The ranks meet in *rounds*: as soon as each has a batch, and otherwise a few times a second. So no call waits
    long for a rank that is alive, however slow its simulators are. There is an update if all have a batch.
    """

    def __init__(self, learner: Learner, choose_threads: Threads, collectives: Collectives) -> None:
        super().__init__(learner, choose_threads)
        self.all_spent = False
        """Whether every rank has used up its share of the steps."""
        self._collectives, self._snapshots = collectives, deque[Future[Tensors]]()

    def carry(self, news: News) -> None:
        """Before `start`, say what the rounds carry beside the batches' sizes."""
        self._news = news

    def _queue_snapshot(self, future: Future[Tensors]) -> None:
        """A snapshot is taken at the next round, and not after a batch, which may wait for another rank for ever."""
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
                "spent": self._news.is_spent,  # Before the news, so that this has all of its steps.
                "stopping": self._stopping,
                "news": self._news.tell(last=False),
            }
            everyones = self._collectives.gather(ours)
            found = {key: [each[key] for each in everyones] for key in ours}
            self._news.hear(found["news"])
            self.all_spent = all(found["spent"])
            if any(found["stopping"]):
                self._news.hear(self._collectives.gather(self._news.tell(last=True)))
                return
            if segments and all(found["rows"]):
                self._learn(
                    segments, sum(found["elsewhere"]), RankBatches(found["rows"], found["segments"], self._collectives)
                )
                segments = None
            elif segments and any(found["spent"]):  # At the very end, one rank may have a batch more than another.
                self._dropped, segments = self._dropped + 1, None
                self._on_update()

    def _next_batch(self) -> tuple[Segments | None, int]:
        with suppress(queue.Empty):
            if not self._stopping and isinstance(job := self._jobs.get(timeout=_ROUND_SECONDS), tuple):
                return job
        return None, 0
