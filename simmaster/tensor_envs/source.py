"""`TensorSource`: the collector's source for a tensor environment, which keeps score and finds faults on its device."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.schema import DEFAULT_POLICY
from simmaster.envs.base import naming_faults
from simmaster.errors import SimmasterError
from simmaster.master.batch import Episode
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.tensors import Tensors
from simmaster.spaces.infos import numbers_in
from simmaster.spaces.leaves import spell, to_keys
from simmaster.stopwatch import Stopwatch
from simmaster.tensor_envs.adapter import TensorEnv, TensorStep

Flags = NDArray[np.bool_]
_MASK = "action mask"


class Outcomes(NamedTuple):
    """A whole rollout's rewards and flags on the host, as [time, copy]."""

    valid: Flags
    reward: NDArray[np.float32]
    terminated: Flags
    truncated: Flags


@dataclass
class TensorBatch:
    """One step of all the copies. Beside `step` it has the fields of a `Batch` that the collector reads."""

    step: TensorStep
    client: NDArray[np.int64]
    first: Flags
    """Flags the copies that have just begun their first scored episode. All of their later episodes are scored too."""
    episodes: Sequence[Episode] = ()
    outcomes: Outcomes | None = None
    """This and `episodes` come only with a rollout's last step, and are for all of it."""
    environment: None = None
    policy: str = DEFAULT_POLICY


class TensorSource:
    """Steps the environment with the collector's actions. It waits for the device once, at the end of each rollout.

    The copies' run-wide numbers begin at `first_number`.
    """

    def __init__(self, env: TensorEnv, first_number: int) -> None:
        self._env, self._first_number, self._staging = env, first_number, Staging(env.device)
        self.clients, self.stepping = np.arange(env.copies), Stopwatch()
        self.action: Tensors | None = None
        """The actions that the next `step` takes, once the collector has chosen them."""
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._means: dict[str, float] = {}
        self._time, self._nobody = 0, np.zeros(env.copies, bool)
        self._rollout: list[TensorStep] = []
        self._scores: list[Tensor] = []  # Each episode's return and length so far, after each of those steps.
        self._score = torch.zeros(2, env.copies, dtype=torch.float64, device=env.device)
        self._is_scored, self._has_begun = self._nobody, False

    def reply_batch(self, batch: TensorBatch, actions: Tensors) -> None:
        self.action = actions

    def client_name(self, client: int) -> str:
        return f"copy-{self._first_number + client}"

    def reset(self, seed: int) -> TensorBatch:
        """Begin new episodes. Any that do not begin at their true start are learned from, but never scored."""
        with naming_faults(None, self._time):
            step = self._env.reset(seed)
            is_whole = not self._env.stagger() and (self._env.can_reset or not self._has_begun)
        self._raise_any_fault(self._staging.download(_soundness([step])), 1)
        self.action, self._rollout, self._scores, self._has_begun = None, [], [], True
        self._score, self._is_scored = torch.zeros_like(self._score), np.full(len(self.clients), is_whole)
        return TensorBatch(step, self.clients, self._is_scored.copy())

    def step(self, is_last: bool) -> TensorBatch:
        """Take the chosen actions. After a rollout's last step, raise for anything in it that was not finite."""
        assert self.action is not None
        action, self.action = self.action, None
        try:
            with self.stepping, naming_faults(None, self._time + 1):
                step = self._env.step(action)
        except SimmasterError:
            if self._rollout:  # An earlier NaN is the likely cause.
                self._raise_any_fault(self._staging.download(_soundness(self._rollout)), len(self._rollout))
            raise
        self._time += 1
        self._rollout.append(step)
        self._scores.append(self._score + torch.stack([step.reward, step.valid]))
        self._score = self._scores[-1].masked_fill(step.terminated | step.truncated, 0)
        return self._conclude() if is_last else TensorBatch(step, self.clients, self._nobody)

    def take_log(self) -> dict[str, float]:
        """Return the mean of each number that the environment has logged since the last call, or else its last mean."""
        logged, self._logged = self._logged, defaultdict(list)
        self._means |= {str(name): statistics.fmean(values) for name, values in logged.items() if values}
        return dict(self._means)

    def _conclude(self) -> TensorBatch:
        steps, scores, self._rollout, self._scores = self._rollout, torch.stack(self._scores), [], []
        columns = tuple(torch.stack([getattr(step, name) for step in steps]) for name in Outcomes._fields)
        logged = tuple({name: each for name, each in step.log.items() if isinstance(each, Tensor)} for step in steps)
        wanted = _soundness(steps), columns, scores, tuple(step.results for step in steps), logged
        soundness, columns, scores, results, logged = self._staging.download(wanted)
        self._raise_any_fault(soundness, len(steps))
        for step, downloaded in zip(steps, logged, strict=True):
            for name, value in {**step.log, **downloaded}.items():
                self._logged[name] += [float(value)] if math.isfinite(value) else []
        outcomes, scored_before = Outcomes(*columns), self._is_scored.copy()
        episodes = self._episodes(outcomes.terminated | outcomes.truncated, scores, results)
        return TensorBatch(steps[-1], self.clients, self._is_scored & ~scored_before, episodes, outcomes)

    def _episodes(self, ended: Flags, scores: Any, results: Sequence[Mapping[str, Any]]) -> list[Episode]:
        episodes = []
        for time, copy in np.argwhere(ended).tolist():
            if self._is_scored[copy]:
                score, length = scores[time, :, copy].tolist()
                info = numbers_in({name: column[copy] for name, column in results[time].items()})
                episodes.append(Episode(copy, score, int(length), info))
            self._is_scored[copy] = True
        return episodes

    def _raise_any_fault(self, soundness: Mapping[str, Flags], steps: int) -> None:
        """Name the earliest number in the last `steps` steps that was not finite."""
        faults = {name: np.argwhere(~sound)[0].tolist() for name, sound in soundness.items() if not sound.all()}
        if faults:
            name, (time, copy) = min(faults.items(), key=lambda fault: fault[1])
            raise SimmasterError(
                f"copy {self._first_number + copy} of the environment at its step {self._time - steps + time + 1}: "
                f"the {name} {'allows no action' if name == _MASK else 'is not finite'}."
            )


def _soundness(steps: Sequence[TensorStep]) -> Tensors:
    """Return, for each field that is learned from, whether a copy's numbers were sound, as [time, copy]."""
    sound = torch.ones(len(steps), len(steps[0].reward), dtype=torch.bool, device=steps[0].reward.device)
    found: Tensors = defaultdict(sound.clone)
    for time, step in enumerate(steps):
        fields = {"reward": step.reward} | {f"info[{key!r}]": column for key, column in step.info.items()}
        fields |= {spell("observation", to_keys(path)): part for path, part in step.observation.items()}
        for name, column in fields.items():
            found[name][time] = _finite_rows(column)
        for path, part in (step.last_observation or {}).items():
            found[spell("last observation", to_keys(path))][time] = _finite_rows(part) | ~step.truncated
        if step.action_mask is not None:  # A copy that will spend its next step on a reset needs no action.
            found[_MASK][time] = step.action_mask.any(1) | ((step.terminated | step.truncated) & ~step.first)
    return dict(found)


def _finite_rows(column: Tensor) -> Tensor:
    return (column * 0).reshape(len(column), -1).sum(1) == 0  # On a CPU, `isfinite` takes several times as long.
