"""The actors for a tensor environment, which choose all its copies' actions and keep their rollout on its device."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.off_policy import OffPolicyConfig
from simmaster.config.values import value_at
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.threads import wait_for_stream
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.policy import Step
from simmaster.policy.predictor import Predictor
from simmaster.policy.tensors import Tensors
from simmaster.replay.buffer import Transitions
from simmaster.segments import Segments
from simmaster.spaces.nests import concatenate, map_arrays
from simmaster.tensor_envs.adapter import TensorStep, where_rows
from simmaster.tensor_envs.source import Outcomes, TensorBatch
from simmaster.training.actor import Edit, PacedActor, warn_of_unseen_infos
from simmaster.training.exploration import epsilons
from simmaster.training.pacing import Pacing
from simmaster.training.rollout_buffer import Clients


class Decision(NamedTuple):
    """The actions for all the copies, and the recurrent state that they were chosen in."""

    env_action: Tensors
    chosen: Step
    state: Tensor


class TensorActor(PacedActor):
    """Collects rollouts of `pacing.batch_size` steps. Each is played with one version of the weights, and ends whole.

    Every step of a copy counts, even one that is spent on a reset, since only the device knows which those are.
    """

    def __init__(
        self, predictor: Predictor, learner: LearnerHandle, pacing: Pacing, deterministic: bool, masked: bool
    ) -> None:
        super().__init__(predictor, learner, pacing, deterministic, masked)
        self._policy, self._staging = predictor.policy, Staging(predictor.policy.device)
        self._seen: list[TensorStep] = []  # Before the rollout's first step, and after each.
        self._decisions: list[Decision] = []
        self._outcomes: Outcomes | None = None
        self._memory: Tensor | None = None  # The recurrent state.
        self._has_handed_over = False

    @property
    def is_last_step(self) -> bool:
        """Whether the actions in flight complete a rollout."""
        return len(self._decisions) * self.in_flight >= self.pacing.batch_size

    @property
    def at_barrier(self) -> bool:
        return self._outcomes is not None or (not self._decisions and self.steps >= self.pacing.budget)

    def observe(self, batch: TensorBatch) -> None:  # type: ignore[override]
        self._seen.append(batch.step)
        self._outcomes, self._clients = batch.outcomes, batch.client
        self.masked |= batch.step.action_mask is not None
        self.steps += self.in_flight

    @torch.no_grad()
    def predict(self) -> Iterator[tuple[Any, Any]]:
        if self.in_flight or not self._seen:
            return
        if not self._decisions:
            self._load_new_weights()
        seen, layout = self._seen[-1], self._policy.action_layout
        blank = seen.reward.new_zeros(len(seen.reward), self._policy.state_size)
        state = blank if self._memory is None else where_rows(seen.first, blank, self._memory)
        noise = layout.noise_like(seen.reward.new_empty(len(seen.reward), self._policy.noise_size))
        chosen = self._explore(self.predictor.step(seen.observation, state, seen.action_mask, noise))
        # A NaN observation is reported when the rollout ends. Until then it must not reach the simulator again.
        yield None, Decision(layout.decode(map_arrays(torch.nan_to_num, chosen.action)), chosen, state)

    def store(self, batch: Any, prediction: Any) -> None:
        self._decisions.append(prediction._replace(env_action={}))
        self._memory, self.in_flight = prediction.chosen.state, len(self._clients)

    def clear_in_flight(self, environments: Clients) -> None:
        self.in_flight = 0

    def forget(self, clients: Clients) -> None:
        """Drop the rollout that has begun. The next batch must come from a reset."""
        self._seen, self._decisions, self._outcomes, self.in_flight = [], [], None, 0

    def hand_over(self, edit: Edit) -> None:
        """Do nothing: all the copies finish a rollout together, so each is handed over at a barrier."""

    @torch.no_grad()
    def cross_barrier(self, edit: Edit) -> None:
        if (outcomes := self._outcomes) is None:
            return
        batch, self._has_handed_over = self._for_learner(outcomes), True
        self._seen, self._decisions, self._outcomes = self._seen[-1:], [], None
        wait_for_stream(self._policy.device)  # The learner has a stream of its own.
        self.steps_elsewhere += int(np.count_nonzero(~outcomes.valid))
        if outcomes.valid.any():
            self.learner.submit(batch, self.steps_elsewhere)
            self.steps_elsewhere = 0

    @abstractmethod
    def _for_learner(self, outcomes: Outcomes) -> object:
        """Return the finished rollout as a batch for the learner."""

    def _explore(self, chosen: Step) -> Step:
        return chosen

    def _next_observations(self) -> Tensors:
        """Return what each step led to. Where an episode's last observation is lost, the one before it stands in."""
        following = []
        for before, step in zip(self._seen, self._seen[1:], strict=False):
            last = map_arrays(_finite, step.last_observation) or before.observation
            ended = step.terminated | step.truncated
            following.append({path: where_rows(ended, last[path], part) for path, part in step.observation.items()})
        return cast(Tensors, _stacked(following))

    def _infos(self, keys: Sequence[str]) -> Tensors:
        """Return the entries in `env.info_keys`, with zeros for the steps that lacked them."""
        steps, columns = self._seen[1:], {}
        if not self._has_handed_over and (
            unseen := [key for key in keys if not any(key in each.info for each in steps)]
        ):
            warn_of_unseen_infos(unseen)
        for key in keys:
            blank = torch.zeros_like(next((step.info[key] for step in steps if key in step.info), steps[0].reward))
            columns[key] = torch.stack([step.info.get(key, blank) for step in steps])
        return columns


class SegmentsActor(TensorActor):
    """Hands an on-policy learner one segment for each copy."""

    def __init__(self, *arguments: Any, info_keys: Sequence[str], keeps_next_observation: bool) -> None:
        super().__init__(*arguments)
        self._info_keys, self._keeps_next_observation = info_keys, keeps_next_observation

    def _for_learner(self, outcomes: Outcomes) -> Segments:
        before, after, chosen = self._seen[:-1], self._seen[1:], [each.chosen for each in self._decisions]
        columns = {name: _stacked([getattr(step, name) for step in before]) for name in ("observation", "first")}
        columns |= {name: _stacked([getattr(step, name) for step in after]) for name in Outcomes._fields}
        columns |= {
            name: _stacked([getattr(each, name) for each in chosen]) for name in ("action", "log_prob", "value")
        }
        masks = [step.action_mask for step in before]
        like = next((mask for mask in masks if mask is not None), None)
        return Segments(
            **columns,
            action_mask=None if like is None else _stacked([torch.ones_like(like) if m is None else m for m in masks]),
            version=torch.full_like(columns["valid"], self.predictor.version, dtype=torch.int64),  # type: ignore[arg-type]
            info=self._infos(self._info_keys),  # type: ignore[arg-type]
            next_value=self._next_values(columns["value"], outcomes.truncated).masked_fill(columns["terminated"], 0),  # type: ignore[arg-type]
            next_observation=self._next_observations() if self._keeps_next_observation else None,
            state=self._decisions[0].state,  # type: ignore[arg-type]
        )

    def _next_values(self, value: Tensor, truncated: NDArray[np.bool_]) -> Tensor:
        """Return the values to bootstrap from: a time limit's is its last observation's, or else the one before's."""
        following = value.roll(-1, 0)
        following[-1] = self._policy.estimate_value(self._seen[-1].observation, self._decisions[-1].chosen.state)
        finals, places = [], []
        for time in np.flatnonzero(truncated.any(1)).tolist():
            rows, final = self._staging.upload(np.flatnonzero(truncated[time])), self._seen[time + 1].last_observation
            if final is None:
                following[time, rows] = value[time, rows]
            else:
                state = self._decisions[time].chosen.state
                finals.append(map_arrays(lambda column, rows=rows: column[rows], (final, state)))
                places.append(time * value.shape[1] + rows)
        if finals:
            following.view(-1)[torch.cat(places)] = self._policy.estimate_value(*concatenate(finals, torch.cat))
        return following


class TransitionsActor(TensorActor):
    """Explores, and hands an off-policy learner single steps. Its next `random_steps` actions are all random."""

    def __init__(self, *arguments: Any, info_keys: Sequence[str], keys: OffPolicyConfig, random_steps: int) -> None:
        super().__init__(*arguments)
        self._info_keys, self._keys, self._random_until = info_keys, keys, self.steps + random_steps
        self._epsilons: Tensor | None = None

    def _explore(self, chosen: Step) -> Step:
        deviation, action = value_at(self._keys.action_noise, self.steps), chosen.action
        if deviation:
            action = {path: (each + deviation * torch.randn_like(each)).clamp(-1, 1) for path, each in action.items()}
        if not self._decisions:
            chances = np.maximum(epsilons(self._keys, self._clients, self.steps), self.steps < self._random_until)
            self._epsilons = self._staging.upload(chances) if chances.any() else None
        if self._epsilons is not None:
            is_random = torch.rand_like(self._epsilons) < self._epsilons
            action = {path: where_rows(is_random, 2 * torch.rand_like(each) - 1, each) for path, each in action.items()}
        return chosen._replace(action=action)

    def _for_learner(self, outcomes: Outcomes) -> Transitions:
        time, copy = np.nonzero(outcomes.valid)
        kept = self._staging.upload(np.flatnonzero(outcomes.valid))
        observation, first = _stacked([(step.observation, step.first) for step in self._seen[:-1]])
        action = torch.cat(list(_stacked([each.chosen.action for each in self._decisions]).values()), 2)
        on_device = {"observation": observation, "next_observation": self._next_observations(), "action": action}
        on_device["info"] = self._infos(self._info_keys)
        return Transitions(
            **map_arrays(lambda column: column.flatten(0, 1).index_select(0, kept), on_device),
            **{name: getattr(outcomes, name)[time, copy] for name in ("reward", "terminated", "truncated")},
            client=copy,
            count=time,
            first=self._staging.download(first)[time, copy],
            state=np.zeros((len(copy), 0), np.float32),
            action_mask=None,
            next_action_mask=None,
        )


def _stacked(nests: Sequence[Any]) -> Any:
    return concatenate(nests, torch.stack)


def _finite(column: Tensor) -> Tensor:
    """Replace the numbers that are not finite, which only a termination's last observation may have, by 0."""
    return column.nan_to_num(0, 0, 0) if column.is_floating_point() else column
