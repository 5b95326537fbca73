"""Inspecting a built environment: listing its nested wrappers, and finding its `action_masks()` method."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium import Env, Wrapper
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from simmaster.envs.multiprocessing.env import MultiprocessingEnv

_INNER = ("env", "_env", "aec_env")  # Where wrappers that are not Gymnasium's keep what they wrap.


def layers(env: Any) -> list[Any]:
    """List an environment and all that it wraps or holds in this process, the outermost first."""
    found = {id(env): env}
    for layer in (queue := [env]):
        inner = [each for each in inner_layers(layer) if id(each) not in found]
        found |= {id(each): each for each in inner}
        queue += inner
    return list(found.values())


def inner_layers(layer: Any) -> list[Any]:
    """List the environments that a wrapper or a `SyncVectorEnv` holds directly."""
    if isinstance(layer, SyncVectorEnv):
        return list(layer.envs)
    held = getattr(layer, "__dict__", {}).items()
    return [
        each for name, each in held if isinstance(each, Env | VectorEnv) or (name in _INNER and hasattr(each, "step"))
    ]


def workers_have(env: Any, name: str) -> bool:
    """Whether a vector environment keeps its copies in other processes, and they have an attribute of that name."""
    pools = (layer for layer in layers(env) if isinstance(layer, AsyncVectorEnv | MultiprocessingEnv))
    return any(any(pool.call("has_wrapper_attr", name)) for pool in pools)


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the environment's sb3-contrib-style `action_masks` method, or None. A vector's gives a mask per copy."""
    while not callable(getattr(type(env), "action_masks", None) or getattr(env, "__dict__", {}).get("action_masks")):
        if isinstance(env, SyncVectorEnv):
            methods = [found for each in env.envs if (found := mask_method(each))]
            return partial(_call_each, methods) if len(methods) == env.num_envs else None
        if isinstance(env, AsyncVectorEnv | MultiprocessingEnv):
            return partial(env.call, "action_masks") if workers_have(env, "action_masks") else None
        if not isinstance(env, Wrapper | VectorWrapper):  # Old Gym's wrappers pass any attribute on.
            forwarded = getattr(env, "action_masks", None)
            return forwarded if callable(forwarded) else None
        if env.action_space != env.env.action_space:  # Masks beneath this wrapper are for other actions.
            return None
        env = env.env
    method: Callable[[], Any] = env.action_masks
    return method


def _call_each(methods: list[Callable[[], Any]]) -> list[Any]:
    return [method() for method in methods]
