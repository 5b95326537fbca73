"""Support for Gymnasium's `NormalizeObservation` and `NormalizeReward` wrappers in the user's environment.

Their statistics would start afresh in each new environment. So the policy standardises observations instead, with
statistics that all copies share and that travel with its weights. Scores use the rewards before `NormalizeReward`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from simmaster.envs.old_gym import modern_reset
from simmaster.envs.seeding import seed_globals
from simmaster.envs.wrappers import layers, workers_have
from simmaster.errors import ConfigError

_OBSERVATION_NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_REWARD_NORMALIZERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_TRANSFORMS = (wrappers.TransformObservation, wrappers.vector.TransformObservation)


def hand_normalization_to_policy(env: Any, verify: bool) -> float | None:
    """Switch off each `NormalizeObservation` that is still learning, and any clipping of its results.

    Return that clipping's limit, infinity if there is none, or None if there is no such wrapper. With `verify`, the
    environment is reset to see that nothing else computes with the standardised numbers.
    """
    if verify and (workers_have(env, "obs_rms") or workers_have(env, "return_rms")):
        raise ConfigError(
            "env.id has NormalizeObservation or NormalizeReward in its own worker processes, where their statistics "
            "cannot be saved. Leave them out, since simmaster normalises both, or use a SyncVectorEnv."
        )
    if not (found := [layer for layer in layers(env) if _is_learning(layer)]):
        return None
    limit = math.inf
    for layer in layers(env):
        if type(layer) in _TRANSFORMS and any(map(_is_learning, layers(layer))) and (clip := _clip_limit(layer)):
            limit = min(limit, clip)
            _transform_with(layer, _as_float32)
    if verify and found != [env]:
        _verify_only_rearranged(env, found)
    for layer in found:
        _transform_with(layer, _as_float32)
    return limit


class RawRewards:
    """Sums the raw rewards that go into an environment's `NormalizeReward`."""

    def __init__(self, normalizers: Sequence[Any]) -> None:
        self._totals: list[Any] = [0.0] * len(normalizers)
        for index, normalizer in enumerate(normalizers):
            self._record(index, normalizer.env)

    @classmethod
    def of(cls, env: Any) -> "RawRewards | None":
        """Start recording an environment's raw rewards, or return None if nothing normalises them."""
        found = [each for each in reward_normalizers(env) if not reward_normalizers(each.env)]
        return cls(found) if found else None

    def take(self) -> NDArray[np.float64]:
        """Return the sums since the last call, one for each copy of the environment."""
        totals, self._totals = self._totals, [0.0] * len(self._totals)
        return np.ravel(totals)

    def _record(self, index: int, env: Any) -> None:
        step = env.step

        def recorded(action: Any) -> Any:
            result = step(action)
            reward = np.asarray(result[1], np.float64)
            self._totals[index] = self._totals[index] + (reward if isinstance(env, VectorEnv) else reward.item())
            return result

        env.step = recorded


class RewardStatistics:
    """Adds `state_dict` and `load_state_dict` for a `NormalizeReward`, so that its statistics are checkpointed."""

    def __init__(self, normalizer: Any) -> None:
        self._moments = normalizer.return_rms

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._moments))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._moments).update(state)


def reward_normalizers(env: Any) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, _REWARD_NORMALIZERS)]


def _is_learning(layer: Any) -> bool:
    """Whether the layer is a `NormalizeObservation` that the user has not frozen. A frozen one is left alone."""
    return isinstance(layer, _OBSERVATION_NORMALIZERS) and layer.update_running_mean


def _as_float32(observation: Any) -> NDArray[np.float32]:
    return np.array(observation, np.float32)


def _transform_with(layer: Any, function: Any) -> None:
    setattr(layer, "observations" if isinstance(layer, VectorEnv) else "observation", function)


def _clip_limit(transform: Any) -> float | None:
    """Return the c for which a `TransformObservation` clips to ±c, or None if it does anything else."""
    if (shape := transform.env.observation_space.shape) is None:
        return None
    trials = [np.full(shape, value, np.float32) for value in (1e30, -1e30, 0.3, -0.7)]
    with np.errstate(all="ignore"):
        results = [transform.func(trial.copy()) for trial in trials]
    if not isinstance(results[0], np.ndarray) or not (limit := float(results[0].flat[0])) > 0:
        return None
    return limit if all(map(np.array_equal, results, (trial.clip(-limit, limit) for trial in trials))) else None


def _verify_only_rearranged(env: Any, normalizers: Sequence[Any]) -> None:
    """Raise if an outer wrapper changes the values that the normalisers output. Rearranging them is allowed."""
    outputs, markers = [], np.array([0.375, -4321.5], np.float32)
    for marker in markers:
        for layer in normalizers:
            _transform_with(layer, lambda observation, marker=marker: np.full(np.shape(observation), marker))
        seed_globals(0, 1)
        outputs.append(_flatten(modern_reset(env.reset(seed=0))[0]))
    differs = outputs[0] != outputs[1]
    if not all((output[differs] == marker).all() for output, marker in zip(outputs, markers, strict=True)):
        raise ConfigError(
            "env.id has a wrapper that computes with what NormalizeObservation gives, so the statistics cannot be "
            "saved with the policy, and an evaluation would see another task. Put NormalizeObservation outside that "
            "wrapper, or leave it out, since the policy standardises its observations."
        )


def _flatten(observation: Any) -> NDArray[np.float64]:
    parts = list(observation.values()) if isinstance(observation, dict) else observation
    if isinstance(parts, list | tuple):
        return np.concatenate([_flatten(part) for part in parts])
    return np.array(observation, np.float64).ravel()
