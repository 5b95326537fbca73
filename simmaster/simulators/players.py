"""The three kinds of player that `SimulatorProcess` takes, behind one interface."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from simmaster.errors import brief
from simmaster.simulators.environments import as_reward
from simmaster.simulators.layers import mask_method
from simmaster.simulators.old_gym import modern_reset, modern_step
from simmaster.wire.masks import MASK_KEY


class Move(NamedTuple):
    """What an action led to. If the episode is over, `state` is its last, or None if that is not known."""

    state: Any
    reward: float
    is_over: bool
    truncated: bool
    info: Mapping[Any, Any]


class Player(Protocol):
    """One environment."""

    def start(self) -> tuple[Any, Mapping[Any, Any]]:
        """The first state of the next episode, and its info."""

    def play(self, action: Any) -> Move:
        """Take an action."""


def adapt(player: Any) -> Player:
    """A Gymnasium environment, an old Gym one, or an object with `current_state` and `action`."""
    if hasattr(type(player), "current_state") and hasattr(type(player), "action"):
        return _SelfRestarting(player)
    if hasattr(player, "reset") and hasattr(player, "step"):
        return _Gym(player)
    raise TypeError(
        f"_build_player returned {brief(player)}, which has neither reset and step nor current_state and action"
    )


class _Gym:
    def __init__(self, env: Any) -> None:
        self._env, self._mask_method = env, mask_method(env)

    def start(self) -> tuple[Any, Mapping[Any, Any]]:
        state, info = modern_reset(self._env.reset())
        return state, self._with_mask(info)

    def play(self, action: Any) -> Move:
        space = getattr(self._env, "action_space", None)
        if getattr(space, "shape", None) and getattr(space, "dtype", None) is not None:
            action = np.asarray(action, space.dtype)  # type: ignore[union-attr]
        state, reward, terminated, truncated, info = modern_step(self._env.step(action))
        info = info if terminated or truncated else self._with_mask(info)
        return Move(state, as_reward(reward), bool(terminated or truncated), bool(truncated and not terminated), info)

    def _with_mask(self, info: Any) -> Any:
        return info if self._mask_method is None else {MASK_KEY: self._mask_method(), **(info or {})}


class _SelfRestarting:
    def __init__(self, player: Any) -> None:
        self._player = player

    def start(self) -> tuple[Any, Mapping[Any, Any]]:
        return self._player.current_state(), {}

    def play(self, action: Any) -> Move:
        reward, is_over = self._player.action(action)
        return Move(None if is_over else self._player.current_state(), as_reward(reward), bool(is_over), False, {})
