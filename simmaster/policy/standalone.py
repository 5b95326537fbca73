"""`StandalonePolicy` and `make_policy`: acting in one environment at a time, outside any run."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from simmaster.config.problems import describe
from simmaster.config.schema import PolicyConfig
from simmaster.errors import ConfigError
from simmaster.policy.factory import build_policy
from simmaster.policy.policy import Policy, Prediction
from simmaster.policy.tensors import to_device
from simmaster.policy.weights import get_weights, set_weights
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, Layout, as_numbers
from simmaster.spaces.leaves import children


class StandalonePolicy:
    """Takes one observation as the environment gives it, and returns an action that the environment accepts.

    A recurrent policy remembers the observations that it has acted on: call `reset` when an episode begins.
    Acting changes no weight or statistic. An observation or a mask that does not fit is a `ValueError`.
    """

    def __init__(self, policy: Policy, expects_mask: bool = False) -> None:
        self.observation_space, self.action_space = policy.spaces
        self._policy, self._expects_mask = policy.requires_grad_(False).eval(), expects_mask
        self._observations = Layout(self.observation_space, "observation")
        self._actions = Layout(self.action_space, "action")
        self._stand_ins: dict[Any, Any] = {}
        """Valid values for what only the critic sees, since a deployed policy may not have it."""
        if policy.actor_space is not self.observation_space:
            blank = self._observations.read(self._observations.blanks(1), 0)
            self._stand_ins = {key: blank[key] for key in blank if key not in (children(policy.actor_space) or ())}
        self._rng = np.random.default_rng()
        self._state = np.zeros((1, policy.state_size), np.float32)

    @property
    def policy_keys(self) -> dict[str, Any]:
        """The network's settings, in the form for `make_policy` or a trainer service job's `config["policy"]`."""
        return {key: copy.copy(value) for key, value in self._policy.settings if not key.startswith("load")}

    def act(self, observation: Any, greedy: bool = False, action_mask: Any = None) -> Any:
        """Sample an action, or with `greedy` pick the likeliest. `action_mask` is as in `info["action_mask"]`."""
        if self._stand_ins and isinstance(observation, Mapping):
            observation = {**self._stand_ins, **observation}
        return self._step(observation, action_mask, None if greedy else self._rng)[0]

    def sample(self, observation: Any, action_mask: Any = None) -> tuple[Any, dict[str, Any]]:
        """Return a sampled action, and a dict of `actions`, `action_logp` and `vf_preds` for the trainer service."""
        action, step = self._step(observation, action_mask, self._rng)
        # A rollout holds a discrete choice as the environment takes it, but a Box's sample before it is clipped.
        boxes = [leaf for leaf in self._actions.leaves if isinstance(leaf.space, spaces.Box)]
        samples = {leaf.path: step.action[leaf.path].reshape(1, *leaf.shape) for leaf in boxes}
        drawn = self._actions.read(step.env_action | samples, 0)
        return action, {"actions": drawn, "action_logp": step.log_prob.item(), "vf_preds": step.value.item()}

    def value(self, observation: Any) -> float:
        """Estimate the observation's value. Call this before `act`, which advances the recurrent state."""
        with torch.inference_mode():
            return float(self._policy.value(*to_device((self._as_row(observation), self._state), self._policy.device)))

    def reset(self, *, seed: int | None = None) -> None:
        """Reset the recurrent state for a new episode. With a `seed`, also reseed the sampling of actions."""
        self._state = np.zeros_like(self._state)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """Return a copy of every weight and running statistic, as NumPy arrays by name."""
        return get_weights(self._policy)

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Load what `get_weights` gave. A missing, extra, misshapen or non-finite entry raises, changing nothing."""
        set_weights(self._policy, weights)

    def _step(self, observation: Any, action_mask: Any, rng: np.random.Generator | None) -> tuple[Any, Prediction]:
        policy, row = self._policy, self._as_row(observation)
        mask = None if action_mask is None else policy.masks.to_row(action_mask, 0)[None]
        policy.masks.check(mask, row)
        if mask is None and self._expects_mask and not policy.masks.observed:
            self._expects_mask = False
            logging.getLogger("simmaster").warning(
                "this policy was trained with action masks. Pass action_mask=info['action_mask'] to act, "
                "or it may pick an illegal action."
            )
        step = policy.predict(row, self._state, mask, rng)
        self._state = step.state
        return self._actions.read(step.env_action, 0), step

    def _as_row(self, observation: Any) -> Arrays:
        row = self._observations.zeros(1)
        try:
            self._observations.write(row, 0, observation)
        except SpaceError as error:
            raise SpaceError(f"{error}.{self._hint_for(observation)}") from None
        self._observations.check(row, 1)
        return row

    def _hint_for(self, misfit: Any) -> str:
        """Return a hint at the likely mistake behind an observation that does not fit the space, or ""."""
        if isinstance(misfit, tuple) and len(misfit) == 2 and isinstance(misfit[1], dict):
            return " Of what reset returns, pass the first."
        if isinstance(misfit, Mapping) and self._stand_ins.keys() - misfit.keys():
            return " A value needs the entries in policy.critic_only too."
        leaf = self._observations.leaves[0]
        with suppress(SpaceError):
            first = as_numbers(self._observations.pick(leaf, misfit, 0))
            if first is not None and first.ndim > len(leaf.shape) and first.shape[1:] == leaf.shape:
                return " That looks like a batch: pass one observation at a time."
        return ""


def make_policy(
    observation_space: spaces.Space[Any], action_space: spaces.Space[Any], **policy_keys: Any
) -> StandalonePolicy:
    """Build a policy with fresh weights from torch's global generator. `policy_keys` are those of `policy:`."""
    if policy_keys.get("load") is not None:
        raise ConfigError("make_policy gives fresh weights, so it takes no `load`. For a run's, use load_policy.")
    try:
        both = Spaces(observation_space, action_space)
        both.describe()
        return StandalonePolicy(build_policy(both, PolicyConfig.model_validate(policy_keys)))
    except SpaceError as error:
        raise ConfigError(str(error)) from None
    except ValidationError as error:
        raise ConfigError(describe(error, {}, PolicyConfig, ("policy",))) from None
