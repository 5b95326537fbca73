"""Recognising a tensor environment from its class or its registration, without building it or importing torch."""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from simmaster.config.signatures import names_parameter
from simmaster.envs.lookup import creator_of, make_mjlab_task
from simmaster.envs.wrappers import layers
from simmaster.errors import FatalError
from simmaster.spaces.nests import map_arrays

ISAAC_LAB_CONFIG = "env_cfg_entry_point"
"""The argument by which Isaac Lab's registrations name a task's config."""
TO_TORCH = {"NumpyToTorch", "JaxToTorch"}
_PACKAGES = {"isaaclab", "mjlab", "mani_skill", "rsl_rl"}
_TO_NUMPY = {"CPUGymWrapper"}  # ManiSkill's, which makes an ordinary environment of one copy.


def is_tensor_source(source: Any, wrappers: Iterable[Any]) -> bool:
    """Whether a spec, class or factory, inside these wrapper classes, is known to build a tensor environment."""
    wrappers = [each for each in wrappers if isinstance(each, type)]
    if any(each.__name__ in _TO_NUMPY for each in wrappers):
        return False
    if isinstance(source, EnvSpec) and ISAAC_LAB_CONFIG in source.kwargs:
        return True
    return any(map(_makes_tensors, [creator_of(source), *wrappers]))


def refuse_tensor_env(env: Any, observation: Any = None) -> None:
    """Raise if a built environment, or the first `observation` of a vector one, shows it to be a tensor environment."""
    kinds, torch, arrays = [type(each) for each in layers(env)], sys.modules.get("torch"), list[Any]()
    map_arrays(arrays.append, observation)
    signs = (
        is_tensor_source(kinds[0], kinds),
        hasattr(env, "num_envs") and hasattr(env, "num_actions") and hasattr(env, "get_observations"),
        hasattr(env, "num_envs")
        and hasattr(env, "single_action_space")
        and not isinstance(env, gymnasium.vector.VectorEnv),
        torch is not None and any(isinstance(each, torch.Tensor) for each in arrays),
    )
    if any(signs):
        raise FatalError(
            f"{type(env).__name__} steps many copies as tensors, which could not be told before it was built. "
            "Set env.tensor=true, or env.tensor=false if it takes NumPy actions and should run in simulator processes."
        )


def _makes_tensors(maker: Any) -> bool:
    if isinstance(maker, partial):
        return _makes_tensors(maker.func)
    ancestry = getattr(maker, "__mro__", [maker])
    if any(str(getattr(each, "__module__", "")).partition(".")[0] in _PACKAGES for each in ancestry):
        return True
    if not isinstance(maker, type):
        return maker is make_mjlab_task
    if issubclass(maker, gymnasium.vector.VectorEnv):
        return any(each.__name__ in {*TO_TORCH, "ManiSkillVectorEnv"} for each in ancestry)
    is_batched = getattr(maker, "is_vector_env", False) is True or hasattr(maker, "single_action_space")
    is_rsl_rls = hasattr(maker, "get_observations") and not issubclass(maker, gymnasium.Env)
    takes_count = names_parameter(maker, "num_envs")
    return is_batched or (takes_count and (is_rsl_rls or names_parameter(maker, "device")))
