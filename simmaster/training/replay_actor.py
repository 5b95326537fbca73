"""`ReplayActor`: the actor of an off-policy algorithm, which explores, and hands over single steps for replay."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.learn.handle import LearnerHandle
from simmaster.master.batch import Batch
from simmaster.policy.policy import Floats, Prediction
from simmaster.policy.predictor import Predictor
from simmaster.replay.buffer import Transitions
from simmaster.segments import ActionColumns, OutcomeColumns, Segments
from simmaster.spaces.nests import map_arrays
from simmaster.training.actor import LearningActor
from simmaster.training.exploration import Exploration
from simmaster.training.pacing import Pacing
from simmaster.training.rollout_buffer import RolloutBuffer


class ReplayActor(LearningActor):
    """An actor that explores, and hands its steps to a replay learner as segments of one step each.

    Its next `random_steps` actions are all random. `run_steps` is the run's count so far, which schedules follow.
    """

    _live = ("_exploration", "_random_until", "_earlier_elsewhere")
    _live_by_client = ("_counts",)

    def __init__(
        self,
        predictor: Predictor,
        buffer: RolloutBuffer,
        learner: LearnerHandle,
        pacing: Pacing,
        deterministic: bool,
        masked: bool,
        exploration: Exploration,
        random_steps: int,
        run_steps: int,
    ) -> None:
        super().__init__(predictor, buffer, learner, pacing, deterministic, masked, keeps_next_observation=True)
        self._exploration, self._random_until = exploration, self.steps + random_steps
        self._earlier_elsewhere = run_steps - self.steps
        self._counts = np.zeros(MAX_CLIENTS, np.int64)

    def predict(self) -> Iterator[tuple[Batch, Prediction]]:
        for batch, prediction in super().predict():
            run_steps = self.steps + self._earlier_elsewhere + self.steps_elsewhere
            all_random = self.steps + self.in_flight < self._random_until
            yield batch, self._exploration.apply(batch, prediction, run_steps, all_random)

    def _action_columns(self, batch: Batch, prediction: Prediction) -> ActionColumns[Any, Any]:
        self._counts[batch.client] += 1
        origin = np.stack([batch.client, self._counts[batch.client]], 1)
        return dataclasses.replace(super()._action_columns(batch, prediction), origin=origin)

    def _outcome_columns(self, batch: Batch) -> OutcomeColumns[Any]:
        mask = batch.action_mask
        if mask is None and self.masked:
            mask = np.ones((len(batch), self.learner.policy.mask_layout.width), bool)
        return dataclasses.replace(super()._outcome_columns(batch), next_action_mask=mask)

    def _value(self, observation: Any, batch: Batch) -> Floats:
        """Return zeros, since a replayed step bootstraps from the critic as it is when the step is replayed."""
        return np.zeros(len(batch), np.float32)

    def _for_learner(self, segments: Segments) -> Transitions:
        self._earlier_elsewhere += self.steps_elsewhere
        return as_transitions(segments)


def as_transitions(segments: Segments) -> Transitions:
    """Convert segments of one step each to transitions for a replay buffer."""
    steps = Segments(**map_arrays(lambda column: column[0], vars(segments)) | {"state": segments.state})
    mask = following = steps.action_mask
    if mask is not None:
        following = np.ones_like(mask) if steps.next_action_mask is None else steps.next_action_mask
        # What comes with an episode's end is the next episode's mask, so the last step's own stands in.
        following = np.where((steps.terminated | steps.truncated)[:, None], mask, following)
        following |= ~following.any(1, keepdims=True)  # These were stored before the first mask came.
    return Transitions(
        client=steps.origin[:, 0],
        count=steps.origin[:, 1],
        first=steps.first,
        observation=steps.observation,
        state=steps.state,
        action=np.concatenate([part.reshape(len(part), -1) for part in steps.action.values()], 1),
        reward=steps.reward,
        terminated=steps.terminated,
        truncated=steps.truncated,
        next_observation=steps.next_observation,
        action_mask=mask,
        next_action_mask=following,
        info=steps.info,
    )
