"""Wrappers that show one environment's raw steps to a callback, for videos and for `simmaster check`."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from simmaster.config.schema import CallConfig, Config
from simmaster.envs.multiagent.pettingzoo import is_game
from simmaster.envs.old_gym import modern_reset, modern_step
from simmaster.envs.vector import autoreset_mode, part_for

Watcher = Callable[[Any, Callable[[], Any], dict[str, Any], bool], None]
"""Is called with a raw observation, a function that renders it, the metadata, and whether the episode has ended."""


def with_watcher(config: Config, watcher: Watcher) -> Config:
    """Return the config with an outermost wrapper that shows `watcher` each step of the first environment built."""
    watched: list[Any] = []

    def wrap(env: Any) -> Any:
        watched.append(env)
        kind = _WatchedVector if isinstance(env, VectorEnv) else _WatchedGame if is_game(env) else _WatchedEnv
        return env if len(watched) > 1 else kind(env, watcher)

    wrappers = [*config.env.wrappers, CallConfig(id=wrap)]
    return config.model_copy(update={"env": config.env.model_copy(update={"wrappers": wrappers})})


class _WatchedEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, watcher: Watcher) -> None:
        super().__init__(env)
        self._watcher = watcher

    def reset(self, **arguments: Any) -> Any:
        result = modern_reset(self.env.reset(**arguments))
        self._watcher(result[0], self.env.render, self.metadata, False)
        return result

    def step(self, action: Any) -> Any:
        result = modern_step(self.env.step(action))
        self._watcher(result[0], self.env.render, self.metadata, bool(result[2] or result[3]))
        return result


class _WatchedGame:
    """Shows a PettingZoo environment to a watcher, with no observation. A game's end is reported at the next reset."""

    def __init__(self, env: Any, watcher: Watcher) -> None:
        self._env, self._watcher, self._began = env, watcher, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **arguments: Any) -> Any:
        if self._began:
            self._watcher(None, lambda: None, {}, True)
        result = self._env.reset(**arguments)
        self._show()
        return result

    def step(self, action: Any) -> Any:
        result, self._began = self._env.step(action), True
        if action is not None:  # An agent that has ended passes.
            self._show()
        return result

    def _show(self) -> None:
        self._watcher(None, getattr(self._env, "render", lambda: None), getattr(self._env, "metadata", {}), False)


class _WatchedVector(VectorWrapper):  # Gymnasium 1.2's takes no type arguments.
    def __init__(self, env: Any, watcher: Watcher) -> None:
        super().__init__(env)
        self._watcher = watcher

    def reset(self, **arguments: Any) -> Any:
        result = self.env.reset(**arguments)
        self._watcher(part_for(result[0], 0), self._render_first, self.metadata, False)
        return result

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        ended = bool(np.ravel(result[2])[0] or np.ravel(result[3])[0])
        gone = ended and autoreset_mode(self.env) == AutoresetMode.SAME_STEP  # It would render the next episode.
        self._watcher(part_for(result[0], 0), (lambda: None) if gone else self._render_first, self.metadata, ended)
        return result

    def _render_first(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]
