"""A learner's thread, when other ranks have learners too."""

import queue
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from simmaster.learn.collectives import Collectives, RankBatches
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors
from simmaster.segments import Segments

_ROUND_SECONDS = 0.2


class News(Protocol):
    """What else the ranks have to tell each other."""

    def tell(self, last: bool) -> Any:
        """This rank's, as plain data."""

    def hear(self, everyones: list[Any]) -> None:
        """By rank."""


class RankLearnerHandle(LearnerHandle):
    """It makes all of its rank's collective calls, since gloo silently mixes up calls that come in different orders.

    The ranks meet in *rounds*: as soon as each has a batch, and otherwise a few times a second. So no call waits
    long for a rank that is alive, however slow its simulators are. There is an update if all have a batch.
    """

    def __init__(
        self,
        collectives: Collectives,
        learner: Learner,
        publish: Callable[[Policy, int], None],
        choose_threads: Callable[[int], int],
    ) -> None:
        super().__init__(learner, publish, choose_threads)
        self.news: News | None = None
        """Set before it starts."""
        self.is_spent: Callable[[], bool] = lambda: False
        """Whether this rank will have no more batches."""
        self.all_spent = False
        self._collectives, self._snapshots = collectives, deque[Future[Tensors]]()

    def snapshot(self) -> Future[Tensors]:
        """At the next round. It does not wait behind a batch, which may wait for another rank for ever."""
        self._snapshots.append(future := Future[Tensors]())
        return future

    def _work(self) -> None:
        assert self.news is not None
        segments, elsewhere = None, 0
        while True:
            while self._snapshots:
                self._snapshots.popleft().set_result(self.learner.state_dict())
            if segments is None:
                segments, elsewhere = self._next_batch()
            ours = {
                "rows": segments.rows if segments else 0,
                "segments": len(segments.state) if segments else 0,
                "elsewhere": elsewhere,
                "spent": self.is_spent(),  # Before the news, so that this has all of its steps.
                "stopping": self._stopping,
                "news": self.news.tell(last=False),
            }
            everyones = self._collectives.gather(ours)
            found = {key: [each[key] for each in everyones] for key in ours}
            self.news.hear(found["news"])
            self.all_spent = all(found["spent"])
            if any(found["stopping"]):
                self.news.hear(self._collectives.gather(self.news.tell(last=True)))
                return
            if segments and all(found["rows"]):
                self._learn(
                    segments, sum(found["elsewhere"]), RankBatches(found["rows"], found["segments"], self._collectives)
                )
                segments = None
            elif segments and any(found["spent"]):  # At the very end, one rank may have a batch more than another.
                self.dropped, segments = self.dropped + 1, None
                self.on_update()

    def _next_batch(self) -> tuple[Segments | None, int]:
        with suppress(queue.Empty):
            if not self._stopping and isinstance(job := self._jobs.get(timeout=_ROUND_SECONDS), tuple):
                return job
        return None, 0
