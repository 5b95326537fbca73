"""`TensorEnv`: one interface to the contracts of Isaac Lab, mjlab, ManiSkill, rsl_rl and Gymnasium's torch wrappers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from numbers import Real
from operator import getitem
from typing import Any, NamedTuple

import gymnasium
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from simmaster.config.signatures import names_parameter
from simmaster.envs.base import as_fault
from simmaster.envs.saved_states import SavedStates
from simmaster.envs.seeding import seed_globals
from simmaster.envs.tensor_signs import TO_TORCH
from simmaster.envs.wrappers import layers
from simmaster.errors import FatalError, SimmasterError, brief
from simmaster.policy.tensors import Tensors, torch_dtype
from simmaster.spaces.infos import MAX_NUMBERS
from simmaster.spaces.leaves import Leaf, leaves, nest, spell
from simmaster.spaces.masks import MASK_KEY, MaskLayout
from simmaster.tensor_envs.spaces import find_spaces

_LAST_OBSERVATION = ("final_obs", "final_observation")
_STEP_COUNTER = "common_step_counter"
_NOT_RESULTS = {*_LAST_OBSERVATION, "final_info", "log", "observations", "time_outs", MASK_KEY}


class TensorStep(NamedTuple):
    """What a reset or a step led to, with a row for each copy. The environment holds none of these tensors."""

    observation: Tensors
    action_mask: Tensor | None
    first: Tensor
    """Whether `observation` begins an episode."""
    valid: Tensor
    """False where the step was spent on a reset, and so is no transition."""
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    """A time limit ended the episode, which did not terminate."""
    last_observation: Tensors | None = None
    """The last observation of each episode that ended, or None if it was lost. The other rows mean nothing."""
    info: Tensors = {}
    """The entries in `env.info_keys`."""
    results: Tensors = {}
    """The info's other entries that have a number for each copy, such as a success."""
    log: Mapping[str, Tensor | float] = {}
    """The means of the entries in the info's `log`."""


class TensorEnv:
    """Steps a built environment without waiting for its device. Constructing this resets it, to find its spaces.

    Its methods raise an `EnvironmentFault` if the environment does, or breaks its contract.
    """

    def __init__(self, env: Any, seed: int, info_keys: Sequence[str], action_bound: float | None) -> None:
        self.env, self.seed, self._info_keys = env, seed, info_keys
        self._layers = list({id(each): each for each in (*layers(env), getattr(env, "unwrapped", env))}.values())
        self._is_rsl_rls = hasattr(env, "num_actions") and hasattr(env, "get_observations")
        self.can_reset = hasattr(env, "reset")
        """Whether the environment has a `reset`. If not, ours returns the observations of the episodes under way."""
        counters = [_StepCounter(layer) for layer in self._layers if _STEP_COUNTER in getattr(layer, "__dict__", ())]
        self.saved_states, self._params = SavedStates([env], counters), dict[str, Any]()
        self._limits_are_terminal = getattr(self._attribute("cfg"), "is_finite_horizon", False)
        declared = env.num_actions if self._is_rsl_rls else self._attribute("single_action_space")
        if self._attribute("num_envs") is None or declared is None:
            raise SimmasterError(
                f"{type(env).__name__} has no {'single_action_space' if declared is None else 'num_envs'}. A tensor "
                "environment needs num_envs, and single_action_space or else rsl_rl's num_actions and get_observations."
            )
        with as_fault("reset"):
            self.copies, self._mode = int(self._attribute("num_envs")), self._autoreset_mode()
            observation, _ = self._reset(seed)
            own = None if self._is_rsl_rls else self._attribute("single_observation_space")
            self.spaces = find_spaces(own, declared, observation, action_bound)
            self._observed, self._acted = map(leaves, self.spaces)
            self._mask_width = MaskLayout(self.spaces).width
            self.device = _part(observation, self._observed[0]).device
            self._nobody = self._resetting = torch.zeros(self.copies, dtype=torch.bool, device=self.device)
            self._observation(observation)

    @torch.no_grad()
    def reset(self, seed: int | None = None) -> TensorStep:
        with as_fault("reset"):
            observation, info = self._reset(seed)
            nobody = self._resetting = self._nobody
            seen = self._observation(observation), self._mask(info)
            return TensorStep(*seen, ~nobody, nobody, nobody.float(), nobody, nobody)

    @torch.no_grad()
    def step(self, action: Tensors) -> TensorStep:
        """Take an action, in the action space's units, in each copy."""
        with as_fault("step"):
            parts = (action[leaf.path].to(torch_dtype(leaf.dtype)) for leaf in self._acted)
            observation, reward, terminated, truncated, info = self._step(nest(self.spaces.action, parts))
            valid = ~self._resetting
            reward = self._column(reward, "rewards").float().where(valid, 0)
            terminated = self._column(terminated, "terminations").bool() & valid
            truncated = self._column(truncated, "time limits").bool() & valid & ~terminated
            ended = terminated | truncated
            if self._limits_are_terminal:
                terminated, truncated = ended, self._nobody
            seen, outcome = self._observation(observation), self._outcome(info, ended)
            step = TensorStep(seen, self._mask(info), ended, valid, reward, terminated, truncated, seen, *outcome)
            return self._with_resets(step, ended, info)

    def _with_resets(self, step: TensorStep, ended: Tensor, info: Mapping[str, Any]) -> TensorStep:
        """Correct a step for the autoreset mode. On entry, its `last_observation` is just its `observation`."""
        if self._mode == AutoresetMode.SAME_STEP:
            key = next((key for key in _LAST_OBSERVATION if info.get(key) is not None), None)
            return step._replace(last_observation=key and self._observation(info[key], f"info[{key!r}]"))  # type: ignore[arg-type]
        if self._mode == AutoresetMode.NEXT_STEP:
            first, self._resetting = self._resetting, ended
            return step._replace(first=first)
        if not ended.any():  # Nothing else can say whether a reset is due, so this mode waits for the device.
            return step
        observation, info = self.env.reset(options={**self._params, "reset_mask": ended.clone()})
        masks = [self._mask(info), step.action_mask]  # A reset's info says nothing of the other copies.
        if given := [mask for mask in masks if mask is not None]:
            merged = where_rows(ended, *(torch.ones_like(given[0]) if mask is None else mask for mask in masks))
            step = step._replace(action_mask=merged)
        return step._replace(observation=self._observation(observation))

    def stagger(self) -> bool:
        """Give each copy's episode a random age, if it has rsl_rl's counter, and return whether it has.

        Otherwise all the copies would reach their time limits together, and a rollout would show one stage of the task.
        """
        ages, limit = self._attribute("episode_length_buf"), self._attribute("max_episode_length")
        if not isinstance(ages, Tensor) or limit is None:
            return False
        ages.copy_(torch.rand(ages.shape, device=ages.device) * limit)
        return True

    def set_params(self, params: dict[str, Any]) -> None:
        if params and self._mode != AutoresetMode.DISABLED:
            raise FatalError("params cannot reach a tensor environment that resets its own copies. Use env.kwargs.")
        self._params = params

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()

    def _attribute(self, name: str) -> Any:
        """Return an attribute from the outermost wrapper that has it, or None."""
        return next((found for layer in self._layers if (found := getattr(layer, name, None)) is not None), None)

    def _autoreset_mode(self) -> AutoresetMode:
        """Return the declared mode, or else next-step for a converted NumPy or JAX environment, or else same-step."""
        metadata = self._attribute("metadata") or {}
        is_own = metadata is not gymnasium.Env.metadata  # Before Gymnasium 1.4, any vector environment may write there.
        mode = self._attribute("autoreset_mode") or (metadata.get("autoreset_mode") if is_own else None)
        is_converted = any(type(layer).__name__ in TO_TORCH for layer in self._layers)
        return AutoresetMode(mode or (AutoresetMode.NEXT_STEP if is_converted else AutoresetMode.SAME_STEP))

    def _reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        if seed is not None:
            seed_globals(seed, 1)
            torch.manual_seed(seed)
        if not self._is_rsl_rls:
            result = self.env.reset(seed=seed, **({"options": dict(self._params)} if self._params else {}))
            observation, info = _checked(result, 2)
            return observation, info
        if self.can_reset:
            self.env.reset(**({"seed": seed} if names_parameter(self.env.reset, "seed") else {}))
        found = self.env.get_observations()
        return _as_groups(*found) if isinstance(found, tuple) else found, {}

    def _step(self, action: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        result = _checked(self.env.step(action), 4 if self._is_rsl_rls else 5)
        if not self._is_rsl_rls:
            return result  # type: ignore[no-any-return]
        observation, reward, ended, extras = result
        ended = self._column(ended, "dones").bool()
        cut = self._column(extras.get("time_outs", self._nobody), "time_outs").bool()
        return _as_groups(observation, extras), reward, ended & ~cut, ended & cut, extras

    def _outcome(self, info: Mapping[str, Any], ended: Tensor) -> tuple[Tensors, Tensors, dict[str, Tensor | float]]:
        """Return a step's `info`, `results` and `log`. A copy that has been reset is read from `final_info`."""
        final, columns = info.get("final_info") or info, {}
        for key in self._info_keys:
            if found := [self._rows(each[key], f"info[{key!r}]").float() for each in (final, info) if key in each]:
                columns[key] = where_rows(ended, found[0], found[-1])
        results = {name: each.to(torch.float32, copy=True) for name, each in islice(self._results(final), MAX_NUMBERS)}
        log = info.get("log") or (info.get("episode") if self._is_rsl_rls else None) or {}
        numbers = {name: each for name, each in log.items() if isinstance(each, Tensor | Real)}
        means = {
            name: each.float().mean() if isinstance(each, Tensor) else float(each) for name, each in numbers.items()
        }
        return columns, results, means

    def _results(self, info: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for key, value in info.items():
            if not isinstance(key, str) or key in _NOT_RESULTS or key.startswith("_"):
                continue
            if isinstance(value, Mapping):
                yield from self._results(value, f"{prefix}{key}.")
            elif isinstance(value, Tensor) and value.shape == (self.copies,):
                yield prefix + key, value

    def _observation(self, nested: Any, name: str = "observation") -> Tensors:
        return {
            leaf.path: self._rows(_part(nested, leaf, name), spell(name, leaf.keys), leaf.shape).to(
                torch_dtype(leaf.dtype), copy=True
            )
            for leaf in self._observed
        }

    def _mask(self, info: Mapping[str, Any]) -> Tensor | None:
        if (mask := info.get(MASK_KEY)) is None:
            return None
        return self._rows(mask, f"info[{MASK_KEY!r}]", (self._mask_width,)).to(torch.bool, copy=True)

    def _column(self, values: Any, name: str) -> Tensor:
        is_upright = isinstance(values, Tensor) and values.shape[1:] == (1,)
        return self._rows(values[:, 0] if is_upright else values, f"batch of {name}", ())

    def _rows(self, values: Any, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return `values` if they are a tensor on the device with a row, of any given `shape`, for each copy."""
        if not isinstance(values, Tensor):
            raise SimmasterError(f"the {name} is {brief(values)}, not a tensor.")
        if values.shape != (wanted := (self.copies, *(values.shape[1:] if shape is None else shape))):
            raise SimmasterError(f"the {name} has shape {list(values.shape)}, not {list(wanted)}.")
        if values.device != self.device:
            raise SimmasterError(f"the {name} is on {values.device}, but the first observation was on {self.device}.")
        return values


class _StepCounter:
    """Saves the count of steps by which Isaac Lab's and mjlab's curricula advance."""

    def __init__(self, counting: Any) -> None:
        self._counting = counting

    def state_dict(self) -> dict[str, int]:
        return {_STEP_COUNTER: int(getattr(self._counting, _STEP_COUNTER))}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        setattr(self._counting, _STEP_COUNTER, state[_STEP_COUNTER])


def where_rows(rows: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """Do as `torch.where` does, with one flag for each row."""
    return torch.where(rows.reshape(*rows.shape, *[1] * (chosen.dim() - rows.dim())), chosen, otherwise)


def _as_groups(observation: Any, extras: Mapping[str, Any]) -> Any:
    """Return rsl_rl's observations as groups. Before its version 3, the critic's came in the extras."""
    critic = extras.get("observations", {}).get("critic") if isinstance(observation, Tensor) else None
    return observation if critic is None else {"policy": observation, "critic": critic}


def _checked(result: Any, length: int) -> Any:
    """Return what a reset or a step gave, if it is that many values and the last is a dict."""
    if isinstance(result, tuple) and len(result) == length and isinstance(result[-1], Mapping):
        return result
    found = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
    raise SimmasterError(
        f"it returned {found}, and must return {length} values that end with a dict, which may be empty."
    )


def _part(observation: Any, leaf: Leaf, whole: str = "observation") -> Tensor:
    name = spell(whole, leaf.keys)
    try:
        part = reduce(getitem, leaf.keys, observation)
    except (LookupError, TypeError):
        raise SimmasterError(f"the {name} is missing.") from None
    if not isinstance(part, Tensor):
        raise SimmasterError(f"the {name} is {brief(part)}, not a tensor. For NumPy's arrays, set env.tensor=false.")
    return part
