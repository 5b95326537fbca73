"""Adapting old Gym's environments, and their look-alikes, to Gymnasium's interface."""

from collections.abc import Mapping
from types import NoneType
from typing import Any

import gymnasium
from gymnasium import spaces

from simmaster.config.signatures import names_parameter, takes
from simmaster.errors import SimmasterError, brief
from simmaster.spaces.leaves import children

Step = tuple[Any, Any, Any, Any, Any]


def modernise(env: Any) -> Any:
    """Return a Gymnasium environment as it is, and wrap any other so that it has Gymnasium's interface."""
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env
    for name in ("observation_space", "action_space", "reset", "step"):
        if getattr(env, name, None) is None:
            raise SimmasterError(f"{brief(env)} has no {name}, which every environment needs.")
    ours = isinstance(env.observation_space, spaces.Space) and isinstance(env.action_space, spaces.Space)
    return env if isinstance(env, gymnasium.Env) and ours and takes(env.reset, "seed") else _OldGym(env)


def as_expected_by(wrapper: Any, env: Any) -> Any:
    """Return the environment to pass to `wrapper`: for a non-Gymnasium class, the one inside our old Gym adapter."""
    is_old = isinstance(wrapper, type) and not issubclass(wrapper, gymnasium.Env)
    return env._env if is_old and isinstance(env, _OldGym) else env


def modern_reset(result: Any) -> tuple[Any, Any]:
    """Return (observation, info) from a reset's result, which may be the observation alone."""
    if isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[1], (dict, Mapping, NoneType)):
        return result[0], result[1] or {}
    return result, {}


def modern_step(result: Any) -> Step:
    """Return Gymnasium's five values from a step's result, which may be old Gym's four."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise SimmasterError(
            f"it returned {brief(result)}, but Gymnasium's step returns "
            "(observation, reward, terminated, truncated, info)."
        )
    if len(result) == 5:
        return tuple(result)
    observation, reward, done, info = result
    truncated = bool(done and isinstance(info, Mapping) and info.get("TimeLimit.truncated"))
    return observation, reward, bool(done) and not truncated, truncated, info


class _OldGym(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space, self.action_space = _space(env.observation_space), _space(env.action_space)
        self.metadata = dict(getattr(env, "metadata", None) or {})
        self.metadata.setdefault("render_fps", self.metadata.get("video.frames_per_second"))
        self.render_mode = getattr(env, "render_mode", None)
        # Old wrappers take any keyword and pass it on, so it is the innermost environment that counts.
        self._reset_takes = {
            name for name in ("seed", "options") if all(takes(e.reset, name) for e in (env, _innermost(env)))
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        if seed is not None and "seed" not in self._reset_takes:
            if callable(getattr(self._env, "seed", None)):
                self._env.seed(seed)
            elif isinstance(self._env, gymnasium.Env):
                self._env.np_random = self.np_random
        if options and "options" not in self._reset_takes:
            raise SimmasterError(f"its reset takes no options, so it cannot be given {brief(options)}.")
        given = {"seed": seed, "options": options}
        result = self._env.reset(**{k: given[k] for k in self._reset_takes if given[k] is not None})
        last = (children(self.observation_space) or {}).get(1)
        if isinstance(last, spaces.Dict) and isinstance(result[1], Mapping) and result[1].keys() == last.spaces.keys():
            return result, {}  # What looks like an info is a part of the observation.
        return modern_reset(result)

    def step(self, action: Any) -> Step:
        return modern_step(self._env.step(action))

    def render(self) -> Any:
        render: Any = getattr(self._env, "render", lambda: None)
        takes_mode = names_parameter(getattr(_innermost(self._env), "render", render), "mode")
        return render(mode="rgb_array") if self.render_mode is None and takes_mode else render()

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        owner = next((env for env in (_innermost(self._env), self._env) if hasattr(env, name)), None)
        if owner is not None or force:
            setattr(self._env if owner is None else owner, name, value)
        return owner is not None or force

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._env, name)


def _innermost(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _space(old: Any) -> Any:
    """Convert one of old Gym's spaces to Gymnasium's. Anything else is left for the caller to refuse."""
    kinds = [] if isinstance(old, spaces.Space) else [kind.__name__ for kind in type(old).__mro__]
    if "Box" in kinds:
        return spaces.Box(old.low, old.high, dtype=old.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(int(old.n), start=int(getattr(old, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(old.nvec, old.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(old.n)
    if "Tuple" in kinds:
        return spaces.Tuple([_space(part) for part in old.spaces])
    if "Dict" in kinds:
        return spaces.Dict([(key, _space(part)) for key, part in old.spaces.items()])
    return old
