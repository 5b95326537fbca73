"""Acting for one role's clients."""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.learn.handle import LearnerHandle
from simmaster.master.batch import Batch, environments_of, join
from simmaster.policy.predictor import Prediction, Predictor
from simmaster.segments import Segments
from simmaster.spaces.layout import Arrays
from simmaster.training.pacing import Pacing
from simmaster.training.rollout_buffer import Clients, Floats, RolloutBuffer

Reply = Callable[[Batch, Arrays], None]


class Actor:
    """Queues its clients' rows, and answers them all at once. By itself it plays a frozen policy.

    The master's thread calls every method.
    """

    def __init__(self, predictor: Predictor, steps: int = 0) -> None:
        self.predictor = predictor
        self.steps = steps
        """Actions whose outcome has come back."""
        self.in_flight = 0
        """Actions from which their environment has not come back. An outcome may wait for others' turns."""
        self.masked = False
        """Some client has sent an action mask."""
        self._waiting: list[Batch] = []
        self._state = np.zeros((MAX_CLIENTS, predictor.state_size), np.float32)
        self._in_flight = np.zeros(MAX_CLIENTS, np.int64)  # By environment.

    def observe(self, batch: Batch) -> None:
        """Take what the clients' last actions led to, and queue those who ask for another."""
        self.steps += int(np.count_nonzero(batch.acted))
        if self._state.size:
            self._state[batch.client[batch.first]] = 0
        if len(asking := batch.select(batch.needs_action)):
            self._waiting.append(asking)

    def land(self, environments: Clients) -> None:
        """These, which are distinct, have come back or never will."""
        self.in_flight -= int(self._in_flight[environments].sum())
        self._in_flight[environments] = 0

    def act(self, reply: Reply) -> bool:
        """Answer everyone who waits, and say whether anyone did."""
        if not self._waiting:
            return False
        batch, self._waiting = join(self._waiting), []
        self.masked |= batch.action_mask is not None
        self._answer(batch, reply)
        np.add.at(self._in_flight, environments_of(batch), 1)
        self.in_flight += len(batch)
        return True

    def forget(self, clients: Clients) -> None:
        """Drop the lost clients. Whoever gets their numbers next starts afresh."""
        self.land(clients)
        remaining = (batch.select(~np.isin(batch.client, clients)) for batch in self._waiting)
        self._waiting = [batch for batch in remaining if len(batch)]

    def _answer(self, batch: Batch, reply: Reply) -> None:
        self._predict(self.predictor, batch, reply)

    def _predict(self, predictor: Predictor, batch: Batch, reply: Reply) -> tuple[Floats, Prediction]:
        """Reply, and give the recurrent state that the prediction began from."""
        state = self._state[batch.client]
        prediction = predictor.predict(batch.observation, state, batch.action_mask)
        reply(batch, prediction.reply)
        self._state[batch.client] = prediction.state
        return state, prediction


log = logging.getLogger("simmaster")


class LearningActor(Actor):
    """An actor that remembers its clients' steps, and feeds them to a learner.

    A `deterministic` one acts with the oldest weights that the pacing allows, and not the latest, so that nothing
    depends on when an update ends.
    """

    def __init__(
        self,
        name: str,
        predictor: Predictor,
        memory: RolloutBuffer,
        learning: LearnerHandle,
        pacing: Pacing,
        deterministic: bool,
    ) -> None:
        super().__init__(predictor, pacing.handed_over)
        self.learning, self.pacing = learning, pacing
        self.sift: Callable[[Segments], Segments] = lambda segments: segments
        """Sees each batch before the learner does, and may drop segments."""
        self.steps_elsewhere = 0
        """Steps since the last batch that other roles took, or that `sift` dropped. Schedules count them too."""
        self._name, self._memory, self._deterministic = name, memory, deterministic
        self._submitted, self._is_first_batch = learning.updates, True

    @property
    def backlog(self) -> int:
        """The batches that are complete but not yet learned."""
        return self._submitted - self.learning.updates - self.learning.dropped

    @property
    def is_behind(self) -> bool:
        """Whether acting must wait for the learner."""
        return self.backlog > self.pacing.max_lag

    @property
    def at_barrier(self) -> bool:
        """Whether acting must stop, so that every segment can be closed."""
        return self.pacing.is_at_barrier(self.steps + self.in_flight)

    def observe(self, batch: Batch) -> None:
        """See `Actor`."""
        if len(acted := batch.select(batch.acted)):
            self._memory.record_outcomes(
                acted.client,
                reward=acted.reward,
                terminated=acted.terminated,
                truncated=acted.truncated,
                final_value=self._final_values(acted),
                info=acted.info,
            )
        super().observe(batch)

    def forget(self, clients: Clients) -> None:
        """Close their segments too."""
        self._memory.close(clients)
        super().forget(clients)

    def hand_over_batches(self) -> None:
        """Give the learner those that are complete."""
        while self.pacing.batch_is_due(self._memory.closed_rows):
            self._hand_over(self.pacing.batch_size)

    def cross_barrier(self) -> None:
        """Give the learner every step whose outcome is known. No action may be in flight."""
        if self._waiting and self.pacing.handed_over < self.steps:
            batch = join(self._waiting)
            self._memory.bootstrap(batch.client, self.predictor.value(batch.observation, self._state[batch.client]))
        self._memory.close_all()
        for parts in range(self.pacing.batches_at_barrier(self._memory.closed_rows), 0, -1):
            if rows := self._memory.closed_rows // parts:
                self._hand_over(rows)
        self.pacing.last_barrier = self.steps

    def _answer(self, batch: Batch, reply: Reply) -> None:
        self.predictor.catch_up(self._submitted - self.pacing.max_lag if self._deterministic else None)
        state, prediction = self._predict(self.predictor, batch, reply)  # First, so simulators work while we write.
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

    def _final_values(self, batch: Batch) -> Floats:
        """A time limit is not a death: the return goes on from the true final observation."""
        values = np.zeros(len(batch), np.float32)
        if batch.truncated.any():
            cut = batch.select(batch.truncated)
            assert cut.final_observation is not None
            values[batch.truncated] = self.predictor.value(cut.final_observation, self._state[cut.client])
        return values

    def _hand_over(self, rows: int) -> None:
        if self._is_first_batch and (unseen := self._memory.unseen_info_keys):
            log.warning("env.info_keys names %s, which no info in the first batch has. It is 0 where missing.", unseen)
        self._is_first_batch = False
        taken = dataclasses.replace(self._memory.take(rows), policy=self._name)
        self.pacing.handed_over += taken.rows
        segments = self.sift(taken)
        self.steps_elsewhere += taken.rows - segments.rows
        if segments.rows:
            self._submitted += 1
            self.learning.submit(segments, self.steps_elsewhere)
            self.steps_elsewhere = 0
