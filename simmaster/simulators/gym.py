"""Gymnasium environments, stepped one after another."""

import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np

from simmaster.errors import SimmasterError, brief
from simmaster.simulators.environments import EnvironmentFault, Outcome
from simmaster.wire.layout import Arrays, Layout
from simmaster.wire.spaces import Spaces


class GymEnvironments:
    """A group of environments from `make`, each with its own seed."""

    def __init__(self, make: Callable[[], Any], seeds: Sequence[int], pulse: Callable[[], None]) -> None:
        self._seeds, self._pulse = seeds, pulse
        self._envs: list[gymnasium.Env[Any, Any]] = []
        for row, seed in enumerate(seeds):
            try:
                _seed_globals(seed, 0)
                self._adopt(make())
            except Exception as error:
                self.close()
                raise EnvironmentFault(row, "its constructor") from error
        self._observations = Layout(self.spaces.observation, "observation")
        self._actions = Layout(self.spaces.action, "action")
        count = len(seeds)
        self._outcome = Outcome(
            observation=self._observations.zeros(count),
            reward=np.zeros(count),
            terminated=np.zeros(count, bool),
            truncated=np.zeros(count, bool),
            final_observation=self._observations.zeros(count),
            lives=np.zeros(count, np.int64),
        )

    def reset(self) -> Outcome:
        """Start the first episodes. Environments that draw from a global generator or a space get seeds too."""
        for row, (env, seed) in enumerate(zip(self._envs, self._seeds, strict=True)):
            _seed_globals(seed, 1)
            env.observation_space.seed(seed + 1)
            env.action_space.seed(seed + 2)
            self._reset(row, seed=seed)
        return self._outcome

    def step(self, action: Arrays) -> Outcome:
        """Take one action in each, and reset those that end."""
        observations, rewards, terminations, truncations, finals, lives = self._outcome
        read, write = self._actions.read, self._observations.write
        for row, env in enumerate(self._envs):
            try:
                result = env.step(read(action, row))
                if type(result) is not tuple or len(result) != 5:
                    _check_result(result, "step", "observation, reward, terminated, truncated, info")
                observation, reward, terminated, truncated, info = result
                rewards[row] = reward if type(reward) is float else _as_number(reward)
                terminations[row], truncations[row] = bool(terminated), bool(truncated)
                write(finals if terminated or truncated else observations, row, observation)
                if info:
                    lives[row] = _lives(info, lives[row])
            except Exception as error:
                raise EnvironmentFault(row, "step") from error
            self._pulse()
            if terminated or truncated:
                self._reset(row)
        return self._outcome

    def close(self) -> None:
        """Close every environment, even if one raises."""
        with ExitStack() as closing:
            while self._envs:
                closing.callback(self._envs.pop().close)

    def _adopt(self, env: Any) -> None:
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise SimmasterError("it is a vector environment. Return a single one, and set env.count.")
        for name in ("observation_space", "action_space", "reset", "step", "close"):
            if not hasattr(env, name):
                raise SimmasterError(f"{brief(env)} has no {name}, which every Gymnasium environment needs.")
        self._envs.append(env)
        if not _takes(env.reset, seed=0):
            raise SimmasterError("its reset takes no seed. Write `def reset(self, *, seed=None, options=None)`.")
        spaces = Spaces(env.observation_space, env.action_space)
        if len(self._envs) == 1:
            spaces.describe()  # Refuses those that are not supported.
            self.spaces = spaces
        elif spaces != self.spaces:
            raise SimmasterError(f"its spaces are {tuple(spaces)}, but another's are {tuple(self.spaces)}.")

    def _reset(self, row: int, **seed: Any) -> None:
        try:
            result = self._envs[row].reset(**seed)
            _check_result(result, "reset", "observation, info")
            self._observations.write(self._outcome.observation, row, result[0])
            self._outcome.lives[row] = _lives(result[1], 0)
        except Exception as error:
            raise EnvironmentFault(row, "reset") from error
        self._pulse()


def _takes(function: Callable[..., Any], **arguments: object) -> bool:
    try:
        inspect.signature(function).bind_partial(**arguments)
    except TypeError:
        return False
    except ValueError:  # Native code may have no signature to read.
        pass
    return True


def _check_result(result: object, method: str, parts: str) -> None:
    if not isinstance(result, tuple | list) or len(result) != len(parts.split(",")):
        raise SimmasterError(f"it returned {brief(result)}, but Gymnasium's {method} returns ({parts}).")


def _as_number(reward: Any) -> float:
    try:
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError):
        raise SimmasterError(f"the reward is {brief(reward)}, not a number.") from None


def _lives(info: object, otherwise: int) -> int:
    lives = info.get("lives") if isinstance(info, Mapping) else None
    return int(lives) if isinstance(lives, int | np.integer) else otherwise


def _seed_globals(seed: int, stream: int) -> None:
    np.random.seed([seed, stream])  # noqa: NPY002 (for environments that use the global generator)
    random.seed(2 * seed + stream)
