"""`StandalonePolicy`, `make_policy` and `load_policy`: using a policy from Python, outside any run."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray
from pydantic import ValidationError

from simmaster.config.loading import config_tree
from simmaster.config.problems import describe
from simmaster.config.schema import STARTING_KEYS, PolicyConfig
from simmaster.config.values import own_copy
from simmaster.errors import ConfigError, brief
from simmaster.files import FilePath
from simmaster.policy.factory import build_policy
from simmaster.policy.heads import check_has_box
from simmaster.policy.policy import Floats, Policy, Prediction
from simmaster.policy.probabilities import probabilities
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.policy.weights import get_weights, set_weights
from simmaster.rundir.saved_run import SavedRun, is_policy_code_key, save_policy
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, Layout, RowError, as_numbers
from simmaster.spaces.leaves import Leaf, children, nest


class StandalonePolicy:
    """Takes one observation as the environment gives it, and returns an action that the environment accepts.

    A recurrent policy remembers the observations that it has acted on: call `reset` when an episode begins.
    Acting changes no weight or statistic. An observation or a mask that does not fit is a `ValueError`.
    """

    def __init__(self, policy: Policy, expects_mask: bool = False) -> None:
        self.observation_space, self.action_space = policy.spaces
        self.module = policy
        """The torch module that acts. Whatever changes its weights changes this policy."""
        self.expects_mask = self._must_warn_of_mask = expects_mask
        """Whether it was trained with action masks."""
        self._observations = Layout(self.observation_space, "observation")
        self._actions = Layout(self.action_space, "action")
        self._stand_ins: dict[Any, Any] = {}
        """Valid values for what only the critic sees, since a deployed policy may not have it."""
        if policy.actor_space is not self.observation_space:
            blank = self._observations.read(self._observations.blanks(1), 0)
            self._stand_ins = {key: blank[key] for key in blank if key not in (children(policy.actor_space) or ())}
        self._rng = np.random.default_rng()
        self._states: Floats | None
        self.reset()

    @property
    def policy_keys(self) -> dict[str, Any]:
        """The network's settings, in the form for `make_policy` or a trainer service job's `config["policy"]`."""
        return {
            key: own_copy(item) for key, item in config_tree(self.module.settings).items() if key not in STARTING_KEYS
        }

    def act(self, observation: Any, greedy: bool = False, action_mask: Any = None) -> Any:
        """Sample an action, or with `greedy` pick the likeliest. `action_mask` is as in `info["action_mask"]`."""
        return self._step(self._with_stand_ins(observation), action_mask, None if greedy else self._rng)[0]

    def act_batch(self, observations: Any, greedy: bool = False, action_mask: Any = None, first: Any = None) -> Any:
        """Choose an action for each of many observations, and return them batched as a vector environment takes them.

        `observations` is a vector environment's batch, or a list of observations. `action_mask` has a mask for each.
        A recurrent policy keeps a state for each row, apart from `act`'s, and clears it where `first` is true.
        """
        rows, count = self._as_rows(observations)
        if action_mask is not None and len(action_mask := self._mask_rows(action_mask)) != count:
            raise SpaceError(f"action_mask has {len(action_mask)} rows, but there are {count} observations.")
        state = self._batch_state(count, first)
        step = self.module.predict(rows, state, self._checked_mask(action_mask, rows), None if greedy else self._rng)
        self._states = step.state
        return self._actions.to_batch(step.env_action)

    def probabilities(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the probability of each discrete action, nested as actions are. Call this before `act`, as `value`.

        A Discrete gives an array with an entry for each value, and a MultiDiscrete a tuple of those. A MultiBinary
        gives each bit's probability of being 1, and a Box beside those gives None.
        """
        if not self.module.mask_layout.width:
            raise ValueError(f"probabilities is for discrete actions, but these are {brief(self.action_space)}.")
        row = self._as_row(self._with_stand_ins(observation))
        mask = self._checked_mask(None if action_mask is None else self._mask_rows([action_mask]), row)
        with torch.inference_mode():
            found = to_numpy(probabilities(self.module, *to_device((row, self._state, mask), self.module.device)))
        return nest(self.action_space, (_arranged(leaf, found.get(leaf.path)) for leaf in self._actions.leaves))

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
            return float(
                self.module.estimate_value(*to_device((self._as_row(observation), self._state), self.module.device))
            )

    def reset(self, *, seed: int | None = None) -> None:
        """Reset the recurrent state for a new episode. With a `seed`, also reseed the sampling of actions."""
        self._state = np.zeros((1, self.module.state_size), np.float32)
        self._states = None
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def get_weights(self) -> dict[str, NDArray[Any]]:
        """Return a copy of every weight and running statistic, as NumPy arrays by name."""
        return get_weights(self.module)

    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Load what `get_weights` gave. A missing, extra, misshapen or non-finite entry raises, changing nothing."""
        set_weights(self.module, weights)

    def save(self, path: FilePath) -> None:
        """Write the weights, settings and spaces as one safetensors file, for `load_policy` and `policy.load`."""
        save_policy(self.module, self.expects_mask, path)

    def _step(self, observation: Any, action_mask: Any, rng: np.random.Generator | None) -> tuple[Any, Prediction]:
        row = self._as_row(observation)
        mask = self._checked_mask(None if action_mask is None else self._mask_rows([action_mask]), row)
        step = self.module.predict(row, self._state, mask, rng)
        self._state = step.state
        return self._actions.read(step.env_action, 0), step

    def _mask_rows(self, masks: Any) -> NDArray[np.bool_]:
        """Flatten a mask for each row, or a vector environment's dict of batched masks."""
        if isinstance(masks, Mapping):
            masks = [dict(zip(masks, row, strict=True)) for row in zip(*masks.values(), strict=True)]
        return np.array([self.module.mask_layout.to_row(mask, row) for row, mask in enumerate(masks)])

    def _checked_mask(self, mask: NDArray[np.bool_] | None, rows: Arrays) -> NDArray[np.bool_] | None:
        self.module.mask_layout.check(mask, rows)
        if mask is None and self._must_warn_of_mask and not self.module.mask_layout.observed:
            self._must_warn_of_mask = False
            logging.getLogger("simmaster").warning(
                "this policy was trained with action masks. Pass action_mask=info['action_mask'] to act, "
                "or it may pick an illegal action."
            )
        return mask

    def _batch_state(self, count: int, first: Any) -> Floats:
        if self._states is None or not self.module.state_size:
            self._states = np.zeros((count, self.module.state_size), np.float32)
        if len(self._states) != count:
            raise ValueError(f"this policy remembers {len(self._states)} rows, not {count}. Call reset to start anew.")
        if (begins := np.zeros(count, bool) if first is None else np.asarray(first, bool)).shape != (count,):
            raise ValueError(f"first has shape {begins.shape}, but there are {count} observations.")
        return np.where(begins[:, None], np.float32(0), self._states)

    def _with_stand_ins(self, observation: Any) -> Any:
        return (
            {**self._stand_ins, **observation} if self._stand_ins and isinstance(observation, Mapping) else observation
        )

    def _as_rows(self, observations: Any) -> tuple[Arrays, int]:
        """Check a list of observations or a vector environment's batch, and return its arrays and its length."""
        layout = self._observations
        try:
            if isinstance(observations, list):
                rows = layout.zeros(count := len(observations))
                for row, observation in enumerate(observations):
                    layout.write(rows, row, self._with_stand_ins(observation))
            else:
                seen = next(leaf for leaf in layout.leaves if not self._stand_ins.keys() & leaf.keys[:1])
                shape = np.shape(layout.pick(seen, observations, 0))
                if len(shape) <= len(seen.shape):
                    raise SpaceError("that is one observation, not a batch. Use act, or put it in a list.")
                count = shape[0]
                if self._stand_ins:
                    blanks = layout.to_batch(layout.blanks(count))
                    observations = {key: blanks[key] for key in self._stand_ins} | dict(observations)
                rows = {path: np.array(array) for path, array in layout.from_batch(observations, count).items()}
            layout.check(rows, count)
        except RowError as error:
            raise SpaceError(f"in row {error.row}, {error}.") from None
        if not count:
            raise SpaceError("there are no observations to act on.")
        return rows, count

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
                return " That looks like a batch: pass one observation at a time, or use act_batch."
        return ""


def _arranged(leaf: Leaf, flat: Floats | None) -> Any:
    """Arrange the probabilities of one part of an action, which are laid out as its mask is."""
    if flat is None or isinstance(leaf.space, spaces.Discrete):
        return flat
    if isinstance(leaf.space, spaces.MultiDiscrete):
        return tuple(np.split(flat, leaf.space.nvec.ravel().cumsum()[:-1]))
    return flat[1::2].reshape(leaf.shape)


def make_policy(
    observation_space: spaces.Space[Any], action_space: spaces.Space[Any], **policy_keys: Any
) -> StandalonePolicy:
    """Build a policy with fresh weights from torch's global generator. `policy_keys` are those of `policy:`.

    Python does not allow `class` as an argument's name, so it may be given as `class_`.
    """
    policy_keys = {"class" if key == "class_" else key: value for key, value in policy_keys.items()}
    if policy_keys.get("load") is not None:
        raise ConfigError("make_policy gives fresh weights, so it takes no `load`. For a run's, use load_policy.")
    try:
        both = Spaces(observation_space, action_space)
        both.describe()
        check_has_box(settings := PolicyConfig.model_validate(policy_keys), [both])
        return StandalonePolicy(build_policy(both, settings))
    except SpaceError as error:
        raise ConfigError(str(error)) from None
    except ValidationError as error:
        raise ConfigError(describe(error, {}, PolicyConfig, ("policy",))) from None


def load_policy(
    run_dir: FilePath,
    name: str | None = None,
    *,
    best: bool = False,
    network: str | Callable[..., Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> StandalonePolicy:
    """Load the policy in a run's latest or `best` checkpoint, on the CPU. It never needs the environment.

    `name` chooses among several. `run_dir` may also be one checkpoint, or a file from a policy's `save`. The user's
    code is imported from where the run found it. If it has moved, or was a Python object, give it again: as `network`,
    or as in `overrides={"policy.class": MyPolicy}`. If someone else made the run, it is imported only with `trust`.
    """
    given = {**(overrides or {}), **({} if network is None else {"policy.network": network})}
    return open_policy(run_dir, name, best, given, trust, "Set `name`")


def open_policy(
    run: FilePath, name: str | None, best: bool, overrides: Mapping[str, Any], trust: bool, how_to_name: str
) -> StandalonePolicy:
    if useless := [key for key in overrides if not is_policy_code_key(key)]:
        raise ConfigError(f"{useless[0]} has no effect here. Only code, such as policy.network, may be given again.")
    saved = SavedRun.open(run, best, trust)
    name = saved.choose(name, how_to_name)
    return StandalonePolicy(saved.policy(name, overrides), expects_mask=saved.facts["masked"][name])
