"""`Actor` and `LearningActor`: choosing one policy's actions with its predictor, and storing steps for its learner."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.learn.handle import LearnerHandle
from simmaster.live import Live
from simmaster.master.batch import Batch, join
from simmaster.policy.policy import Floats, Prediction
from simmaster.policy.predictor import Predictor
from simmaster.segments import ActionColumns, OutcomeColumns, Segments
from simmaster.spaces.layout import Arrays, any_true
from simmaster.training.pacing import Pacing
from simmaster.training.rollout_buffer import Clients, RolloutBuffer

Edit = Callable[[Segments], Segments]
"""A function that may change or drop a batch's segments before the learner gets them."""


class Actor(Live):
    """Chooses actions for one policy's clients and tracks their recurrent states. It stores no experience."""

    _live: ClassVar[Sequence[str]] = ("predictor", "steps", "in_flight", "masked")
    _live_by_client: ClassVar[Sequence[str]] = ("_state", "_in_flight")

    def __init__(self, predictor: Predictor, steps: int = 0, masked: bool = False) -> None:
        self.predictor = predictor
        self.steps = steps
        """The number of actions whose outcome has come back."""
        self.in_flight = 0
        """The number of actions whose environment is still stepping. An outcome may come later, after others' turns."""
        self.masked = masked
        """Whether any client has ever sent an action mask."""
        self._waiting: list[Batch] = []
        self._state = np.zeros((MAX_CLIENTS, predictor.state_size), np.float32)
        self._in_flight = np.zeros(MAX_CLIENTS, np.int64)  # By environment.

    def observe(self, batch: Batch) -> None:
        """Process the results of the clients' last actions, and queue the clients that need another action."""
        self._record_outcomes(batch)
        if self._state.size:
            self._state[batch.client[batch.first]] = 0
        if len(asking := batch.select(batch.needs_action)):
            self._waiting.append(asking)

    def predict(self) -> Iterator[tuple[Batch, Prediction]]:
        """Yield batches of the queued clients with their chosen actions. Pass each pair to `store`."""
        if self._waiting:
            batch, self._waiting = join(self._waiting), []
            for predictor, rows in self._predictors_for(batch):
                yield rows, predictor.predict(rows.observation, self._state_of(rows), rows.action_mask)

    def store(self, batch: Batch, prediction: Prediction) -> None:
        """Record that these actions have been sent, and keep the next recurrent states."""
        if self._state.size:
            self._state[batch.client] = prediction.state
        self.masked |= batch.action_mask is not None
        if batch.environment is None:
            self._in_flight[batch.client] = 1
        else:
            np.add.at(self._in_flight, batch.environment, 1)
        self.in_flight += len(batch)

    def clear_in_flight(self, environments: Clients) -> None:
        """Stop counting these environments as stepping: they have replied or been lost. List each only once."""
        self.in_flight -= sum(self._in_flight[environments].tolist())
        self._in_flight[environments] = 0

    def forget(self, clients: Clients) -> None:
        """Drop clients that have been lost. A new client with the same number starts afresh."""
        self.clear_in_flight(clients)
        remaining = (batch.select(~np.isin(batch.client, clients)) for batch in self._waiting)
        self._waiting = [batch for batch in remaining if len(batch)]

    def live_state(self) -> dict[str, Any]:
        return super().live_state() | {"waiting": [vars(batch) | {"episodes": ()} for batch in self._waiting]}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        super().load_live_state(state)
        self._waiting = [Batch(**columns) for columns in state["waiting"]]

    def _record_outcomes(self, batch: Batch) -> None:
        self.steps += int(np.count_nonzero(batch.acted))

    def _state_of(self, batch: Batch) -> Floats:
        """Return each row's recurrent state. A feed-forward policy's has no columns, so any rows will do."""
        return self._state[batch.client] if self._state.size else self._state[: len(batch)]

    def _predictors_for(self, batch: Batch) -> list[tuple[Predictor, Batch]]:
        """Split a batch into pairs of a predictor and the rows that it should choose actions for."""
        return [(self.predictor, batch)]


class PacedActor(Actor, ABC):
    """An actor that feeds a learner, and waits when that is too far behind.

    If `deterministic`, it acts with the oldest weights that `max_lag` allows, so nothing depends on when updates end.
    """

    _live: ClassVar[Sequence[str]] = ("pacing", "steps_elsewhere")

    def __init__(
        self, predictor: Predictor, learner: LearnerHandle, pacing: Pacing, deterministic: bool, masked: bool
    ) -> None:
        super().__init__(predictor, pacing.handed_over, masked)
        self.learner, self.pacing, self._deterministic = learner, pacing, deterministic
        self.steps_elsewhere = 0
        """The steps since the last batch that other actors took, or that were dropped. Schedules count them too."""

    @property
    def is_behind(self) -> bool:
        """Whether acting must wait, because more than `max_lag` batches are queued for the learner."""
        return self.learner.backlog > self.pacing.max_lag

    @property
    @abstractmethod
    def at_barrier(self) -> bool:
        """Whether acting must pause so that all the steps so far, even unfinished segments, go to the learner."""

    @abstractmethod
    def hand_over(self, edit: Edit) -> None:
        """Submit every complete batch to the learner, after passing it through `edit`."""

    @abstractmethod
    def cross_barrier(self, edit: Edit) -> None:
        """Close all segments and submit their steps, through `edit`. No environment may still be stepping."""

    def _load_new_weights(self) -> None:
        oldest_allowed = self.learner.submitted - self.pacing.max_lag
        if published := self.learner.take_weights(oldest_allowed if self._deterministic else None):
            self.predictor.load(*published)


class LearningActor(PacedActor):
    """An actor that stores its clients' steps in a rollout buffer, and hands them to a learner in batches."""

    _live: ClassVar[Sequence[str]] = ("_buffer", "_is_first_batch")

    def __init__(
        self,
        predictor: Predictor,
        buffer: RolloutBuffer,
        learner: LearnerHandle,
        pacing: Pacing,
        deterministic: bool = False,
        masked: bool = False,
        keeps_next_observation: bool = False,
    ) -> None:
        super().__init__(predictor, learner, pacing, deterministic, masked)
        self._buffer, self._keeps_next_observation, self._is_first_batch = buffer, keeps_next_observation, True

    @property
    def at_barrier(self) -> bool:
        return self.pacing.is_at_barrier(self.steps + self.in_flight)

    def store(self, batch: Batch, prediction: Prediction) -> None:
        self._buffer.record_actions(batch.client, self._action_columns(batch, prediction), self._state_of(batch))
        super().store(batch, prediction)

    def hand_over(self, edit: Edit) -> None:
        while self.pacing.batch_is_due(self._buffer.closed_rows):
            self._submit(self.pacing.batch_size, edit)

    def cross_barrier(self, edit: Edit) -> None:
        if self._waiting and self.pacing.handed_over < self.steps:
            batch = join(self._waiting)
            self._buffer.bootstrap(batch.client, self._value(batch.observation, batch))
        self._buffer.close_all()
        for parts in range(self.pacing.batches_at_barrier(self._buffer.closed_rows), 0, -1):
            if rows := self._buffer.closed_rows // parts:
                self._submit(rows, edit)
        self.pacing.last_barrier = self.steps

    def forget(self, clients: Clients) -> None:
        self._buffer.close(clients)
        super().forget(clients)

    def _record_outcomes(self, batch: Batch) -> None:
        if steps := len(acted := batch.select(batch.acted)):
            self._buffer.record_outcomes(acted.client, self._outcome_columns(acted))
            self.steps += steps

    def _action_columns(self, batch: Batch, prediction: Prediction) -> ActionColumns[Any, Any]:
        return ActionColumns(
            observation=batch.observation,
            first=batch.first,
            action_mask=batch.action_mask,
            action=prediction.action,
            log_prob=prediction.log_prob,
            value=prediction.value,
            version=np.array(self.predictor.version),
        )

    def _outcome_columns(self, batch: Batch) -> OutcomeColumns[Any]:
        return OutcomeColumns(
            reward=batch.reward,
            terminated=batch.terminated,
            truncated=batch.truncated,
            info=batch.info or {},
            next_value=self._values_at_time_limits(batch),
            next_observation=_next_observations(batch) if self._keeps_next_observation else None,
        )

    def _value(self, observation: Arrays, batch: Batch) -> Floats:
        """Return the value to bootstrap from, for an observation by each of a batch's clients."""
        return self.predictor.value(observation, self._state_of(batch))

    def _for_learner(self, segments: Segments) -> object:
        return segments

    def _predictors_for(self, batch: Batch) -> list[tuple[Predictor, Batch]]:
        self._load_new_weights()  # This is the only place where they change.
        return super()._predictors_for(batch)

    def _values_at_time_limits(self, batch: Batch) -> Floats:
        """Return the value of each truncated episode's true final observation, and 0 for the other rows."""
        values = np.zeros(len(batch), np.float32)
        if any_true(batch.truncated):
            cut = batch.select(batch.truncated)
            assert cut.final_observation is not None
            values[batch.truncated] = self._value(cut.final_observation, cut)
        return values

    def _submit(self, rows: int, edit: Edit) -> None:
        if self._is_first_batch and (unseen := self._buffer.unseen_info_keys):
            warn_of_unseen_infos(unseen)
        self._is_first_batch = False
        taken = self._buffer.take(rows)
        self.pacing.handed_over += taken.rows
        segments = edit(taken)
        self.steps_elsewhere += taken.rows - segments.rows
        if segments.rows:
            self.learner.submit(self._for_learner(segments), self.steps_elsewhere)
            self.steps_elsewhere = 0


def warn_of_unseen_infos(keys: object) -> None:
    message = "env.info_keys names %s, which no info in the first batch has. It is 0 where missing."
    logging.getLogger("simmaster").warning(message, keys)


def _next_observations(batch: Batch) -> Arrays:
    """Return what each row's action led to. Where an episode has ended, `observation` is already the next one's."""
    if batch.final_observation is None:
        return batch.observation
    ended, observation = batch.ended, {path: array.copy() for path, array in batch.observation.items()}
    for path, array in observation.items():
        array[ended] = batch.final_observation[path][ended]
    return observation
