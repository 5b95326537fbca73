"""Doing jobs: one update each, by the learner that a run uses."""

import copy
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from simmaster.config.defaults import algorithm_for_spaces
from simmaster.errors import ConfigError, RunError, brief
from simmaster.learn.learner import Learner
from simmaster.learn.ppo import PPO
from simmaster.policy.choices import resolve_policy, sees_images
from simmaster.policy.heads import is_continuous
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, choose_device, to_device, to_numpy
from simmaster.policy.weights import check_weights, get_weights
from simmaster.segments import Segments
from simmaster.service.columns import Columns, read_columns
from simmaster.service.protocol import BadJob, as_name
from simmaster.service.settings import JobConfig, read_settings
from simmaster.wire.layout import Arrays
from simmaster.wire.leaves import choices, leaves
from simmaster.wire.masks import MASK_KEY
from simmaster.wire.spaces import SpaceError, Spaces

_INFO = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "explained_variance")
_MOST_TRAINERS = 256


@dataclass(frozen=True)
class _Trainer:
    """What outlives a job. A job that fails changes only the policy's weights, which the next one replaces."""

    policy: Policy
    rng: np.random.Generator
    state: Tensors | None = None
    """Its learner's."""
    used: float = field(default_factory=time.monotonic)


class Trainers:
    """A trainer for each worker and uid. Those idle for `idle_seconds` are freed, as are the oldest of too many."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._trainers: dict[Hashable, _Trainer] = {}  # The longest idle comes first.

    def __len__(self) -> int:
        return len(self._trainers)

    def run(self, worker_id: str, job: object, before_step: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """The answer to a job's body. `before_step` may raise, to abandon it."""
        if not isinstance(job, Mapping):
            raise BadJob(f"the job is {brief(job)}, not a map.")
        key, (settings, spaces) = (worker_id, as_name(job.get("uid"), "uid")), read_settings(job.get("config"))
        columns = read_columns(job.get("rollouts"), spaces)
        self._free_idle()
        torch.set_num_threads(settings.threads)
        try:
            trainer = self._trainer_for(key, settings, spaces, job.get("weights"))
            learner, rng = _learner(trainer, settings, job.get("weights"))
            metrics = learner.update(_as_segments(columns, learner.policy), before_step)
        except (ConfigError, RunError, SpaceError) as error:
            raise BadJob(str(error)) from None
        weights = get_weights(learner.policy)
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise BadJob("the new weights are not finite. Lower config.lr.")
        self._trainers.pop(key, None)
        self._trainers[key] = replace(trainer, rng=rng, state=learner.state_dict(), used=time.monotonic())
        return {"info": {name: metrics[name] for name in _INFO}, "weights": weights}

    def _trainer_for(self, key: Hashable, settings: JobConfig, spaces: Spaces, weights: object) -> _Trainer:
        """Adam's moments mean nothing to another network, so that gets a new trainer."""
        network, known = resolve_policy(settings.policy, spaces.observation), self._trainers.get(key)
        if known is None or known.policy.spaces != spaces or known.policy.settings != network:
            with torch.device("meta"):  # It has shapes but takes no memory, however large a network the job names.
                outline = Policy(spaces, network)
            _fitted(weights, outline)
            known = _Trainer(Policy(spaces, network), np.random.default_rng(settings.seed))
        known.policy.to(choose_device(settings.device, "config.device"))
        return known

    def _free_idle(self) -> None:
        since = time.monotonic() - self._idle_seconds
        recent = [(key, trainer) for key, trainer in self._trainers.items() if trainer.used > since]
        self._trainers = dict(recent[-_MOST_TRAINERS:])


def _as_segments(columns: Columns, policy: Policy) -> Segments:
    """One long segment. Wherever its steps stop following each other, the episode counts as truncated."""
    value, terminated, cut = columns["vf_preds"], columns["terminateds"], columns["truncateds"].copy()
    cut[-1] = True
    if "eps_id" in columns:
        cut[:-1] |= np.diff(columns["eps_id"]) != 0
    cut &= ~terminated
    next_value = np.where(cut, value, np.roll(value, -1))  # With no `new_obs`, a step's own value is the best guess.
    if "new_obs" in columns and cut.any():
        next_value[cut] = _values(policy, {path: array[cut] for path, array in columns["new_obs"].items()})
    action = {}
    for leaf in leaves(policy.spaces.action):
        given, found = columns["actions"][leaf.path], choices(leaf.space)
        action[leaf.path] = given.reshape(len(given), -1) if found is None else given.astype(np.int64) - found.start
    return Segments(
        observation={path: array[:, None] for path, array in columns["obs"].items()},
        action={path: array[:, None] for path, array in action.items()},
        action_mask=columns[MASK_KEY][:, None] if MASK_KEY in columns else None,
        info={},
        first=np.roll(terminated | cut, 1)[:, None],
        reward=columns["rewards"][:, None],
        terminated=terminated[:, None],
        truncated=cut[:, None],
        log_prob=columns["action_logp"][:, None],
        value=value[:, None],
        next_value=next_value[:, None],
        version=np.zeros((len(value), 1), np.int64),
        valid=np.ones((len(value), 1), bool),
        state=np.zeros((1, 0), np.float32),
    )


def _learner(trainer: _Trainer, settings: JobConfig, weights: object) -> tuple[Learner, np.random.Generator]:
    """A learner with the job's settings and weights and a copy of the trainer's state, and its generator."""
    policy, rng = trainer.policy, copy.deepcopy(trainer.rng)
    images, continuous = sees_images(policy.spaces.observation, policy.settings), is_continuous(policy.spaces.action)
    learner = Learner(policy, PPO(algorithm_for_spaces(settings, images=images, continuous=continuous)), rng)
    if trainer.state is not None:
        learner.load_state_dict(trainer.state)
    policy.load_state_dict(_fitted(weights, policy))
    return learner, rng


def _fitted(weights: object, policy: Policy) -> Tensors:
    try:
        return check_weights(policy, weights)
    except ValueError as error:
        hint = "" if "finite" in str(error) else " Check the spaces, and config.policy, which names the network."
        raise BadJob(f"{error}.{hint}") from None


def _values(policy: Policy, observation: Arrays) -> NDArray[np.float32]:
    no_state = np.zeros((len(next(iter(observation.values()))), 0), np.float32)
    with torch.no_grad():
        values: NDArray[np.float32] = to_numpy(policy.value(*to_device((observation, no_state), policy.device)))
    return values
