"""One policy in training: its predictor, its memory and its learner."""

import logging
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from simmaster.config.schema import MAX_CLIENTS
from simmaster.learn.learner import Learner
from simmaster.master.batch import Batch
from simmaster.master.memory import Clients, SegmentMemory
from simmaster.master.predictor import Predictor
from simmaster.segments import Segments
from simmaster.training.learner_thread import LearnerThread
from simmaster.training.pacing import Pacing
from simmaster.training.sharing import Threads
from simmaster.training.stopwatch import Stopwatch
from simmaster.wire.layout import Arrays

log = logging.getLogger("simmaster")


class Trainer:
    """Takes its clients' rows, answers them when the pacing allows, and feeds the learner.

    The master's thread calls every method. It must `advance` again after each of the learner's updates.

    A `deterministic` one acts with the oldest weights that the pacing allows, and not the latest, so that nothing
    depends on when an update ends.
    """

    def __init__(
        self,
        learner: Learner,
        predictor: Predictor,
        memory: SegmentMemory,
        pacing: Pacing,
        threads: Threads,
        deterministic: bool,
    ) -> None:
        self.pacing = pacing
        self.acting, self.withholding = Stopwatch(), Stopwatch()
        self.learning = LearnerThread(learner, predictor.publish, lambda step: threads(step, self.withholding.running))
        self.sift: Callable[[Segments], Segments] = lambda segments: segments
        """Sees each batch before the learner does, and may drop segments."""
        self.began = False
        """Some client has been sent an action."""
        self.finished = pacing.at_barrier
        """The budget is spent, and all of it has been learned from."""
        self.masked = False
        """Some client has sent an action mask."""
        self._predictor, self._memory = predictor, memory
        self._waiting: list[Batch] = []
        self._submitted, self._is_first_batch = learner.updates, True
        self._deterministic = deterministic
        self._state = np.zeros((MAX_CLIENTS, predictor.state_size), np.float32)
        self._in_flight = np.zeros(MAX_CLIENTS, bool)

    def observe(self, batch: Batch) -> None:
        """Remember what the clients' last actions led to, and queue those who ask for another."""
        with self.acting:
            if len(acted := batch.select(batch.acted)):
                self._memory.record_outcomes(
                    acted.client,
                    reward=acted.reward,
                    terminated=acted.terminated,
                    truncated=acted.truncated,
                    final_value=self._final_values(acted),
                    info=acted.info,
                )
                self._in_flight[acted.client] = False
                self.pacing.in_flight -= len(acted)
                self.pacing.steps += len(acted)
            if self._state.size:
                self._state[batch.client[batch.first]] = 0
            if len(asking := batch.select(batch.needs_action)):
                self._waiting.append(asking)

    def advance(self, reply: Callable[[Batch, Arrays], None]) -> None:
        """Answer everyone who waits, unless the learner is too far behind, and hand over what is complete."""
        with self.acting:
            if self.pacing.at_barrier:
                self._cross_barrier()
            if self._waiting and self.pacing.may_act(self._backlog):
                self._predictor.catch_up(self._submitted - self.pacing.max_lag if self._deterministic else None)
                self._act(Batch.join(self._waiting), reply)
                self._waiting = []
            while self.pacing.batch_is_due(self._memory.closed_rows):
                self._hand_over(self.pacing.batch_size)
        self.withholding.set_running(self._backlog > self.pacing.max_lag)
        self.finished = self.pacing.at_barrier and self._backlog == 0

    def forget(self, clients: Clients) -> None:
        """Close the lost clients' segments. Whoever gets their numbers next starts afresh."""
        self._memory.close(clients)
        self.pacing.in_flight -= int(self._in_flight[clients].sum())
        self._in_flight[clients] = False
        remaining = (batch.select(~np.isin(batch.client, clients)) for batch in self._waiting)
        self._waiting = [batch for batch in remaining if len(batch)]

    @property
    def _backlog(self) -> int:
        return self._submitted - self.learning.updates

    def _act(self, batch: Batch, reply: Callable[[Batch, Arrays], None]) -> None:
        state = self._state[batch.client]
        self.began = True
        self.masked |= batch.action_mask is not None
        prediction = self._predictor.predict(batch.observation, state, batch.action_mask)
        reply(batch, prediction.reply)  # First, so that the simulators work while we write.
        self._memory.record_actions(
            batch.client,
            observation=batch.observation,
            first=batch.first,
            action_mask=batch.action_mask,
            state=state,
            action=prediction.action,
            log_prob=prediction.log_prob,
            value=prediction.value,
            version=prediction.version,
        )
        self._state[batch.client] = prediction.state
        self._in_flight[batch.client] = True
        self.pacing.in_flight += len(batch)

    def _final_values(self, batch: Batch) -> NDArray[np.float32]:
        """A time limit is not a death: the return goes on from the true final observation."""
        values = np.zeros(len(batch), np.float32)
        if batch.truncated.any():
            cut = batch.select(batch.truncated)
            assert cut.final_observation is not None
            values[batch.truncated] = self._predictor.value(cut.final_observation, self._state[cut.client])
        return values

    def _cross_barrier(self) -> None:
        if self._waiting and self.pacing.handed_over < self.pacing.steps:
            batch = Batch.join(self._waiting)
            self._memory.bootstrap(batch.client, self._predictor.value(batch.observation, self._state[batch.client]))
        self._memory.close()
        for parts in range(self.pacing.batches_at_barrier(self._memory.closed_rows), 0, -1):
            if rows := self._memory.closed_rows // parts:
                self._hand_over(rows)
        self.pacing.pass_barrier()

    def _hand_over(self, rows: int) -> None:
        if self._is_first_batch and (unseen := self._memory.unseen_info_keys):
            log.warning("env.info_keys names %s, which no info in the first batch has. It is 0 where missing.", unseen)
        self._is_first_batch = False
        segments = self._memory.take(rows)
        self.pacing.handed_over += segments.rows
        if (segments := self.sift(segments)).rows:
            self._submitted += 1
            self.learning.submit(segments)
