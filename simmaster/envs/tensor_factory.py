"""`TensorFactory`: constructing a tensor environment with all its copies, in the way that its package expects."""

import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from simmaster.config.references import Reference
from simmaster.config.registry import load
from simmaster.config.signatures import check_call, names_parameter
from simmaster.config.values import own_copy
from simmaster.envs.base import Context, Environments, as_fault
from simmaster.envs.factory import Maker
from simmaster.envs.lookup import creator_of, look_up
from simmaster.envs.seeding import seed_globals
from simmaster.envs.tensor_signs import ISAAC_LAB_CONFIG
from simmaster.envs.watching import Watcher
from simmaster.errors import ConfigError, SimmasterError, brief

_CALL_HINT = " Set its arguments in env.kwargs. Only `num_envs`, `device` and `context` are filled in for it."


@dataclass(frozen=True)
class TensorFactory:
    """Builds a tensor environment. It imports torch first only if the constructor asks for a `device`."""

    source: Maker
    wrappers: Sequence[Maker] = ()
    info_keys: Sequence[str] = ()
    action_bound: float | None = None
    device: str = "auto"
    """The value of `run.device`."""
    local_rank: int | None = None
    watcher: Watcher | None = field(default=None, compare=False)

    def __call__(self, contexts: Sequence[Context], pulse: Callable[[], None]) -> Environments:
        """Build a copy for each context, behind the NumPy interface that `simmaster eval` plays through."""
        env = self.build(len(contexts), contexts[0])
        on_host: Environments = load("tensor_envs.on_host:OnHost")(env, contexts[0].seed, pulse, self.watcher)
        return on_host

    def build(self, copies: int, context: Context) -> Any:
        """Build and wrap the environment, reset it, and return it as a `tensor_envs.adapter.TensorEnv`."""
        source = look_up(self.source[0], "env.id")
        if isinstance(self.source[0], Reference):
            self.source[0].enter_its_folder()
        seed_globals(context.seed, 0)
        with ExitStack() as on_failure:
            with as_fault("its constructor"):
                env = self._construct(source, copies, context)
                on_failure.callback(getattr(env, "close", lambda: None))
                for index, (name, arguments) in enumerate(self.wrappers):
                    if (env := look_up(name, key := f"env.wrappers.{index}.id")(env, **own_copy(arguments))) is None:
                        raise SimmasterError(f"{key} returned {brief(env)}, not an environment.")
                env = _resetting_itself(env)
            adapted = load("tensor_envs.adapter:TensorEnv")(env, context.seed, self.info_keys, self.action_bound)
            on_failure.pop_all()
        return adapted

    def _construct(self, source: Any, copies: int, context: Context) -> Any:
        kwargs, creator = dict(own_copy(self.source[1])), creator_of(source)
        offers: dict[str, Callable[[], Any]] = {
            "num_envs": lambda: copies,
            "device": self._choose_device,
            "context": lambda: context,
        }
        wanted = {name for name in offers if names_parameter(creator, name)} - kwargs.keys()
        if not isinstance(source, EnvSpec):
            check_call(source, [], dict.fromkeys(wanted) | kwargs, "env", _CALL_HINT)
        kwargs = {name: offers[name]() for name in wanted} | kwargs
        if "torch" in sys.modules:  # Choosing the device has imported it.
            sys.modules["torch"].manual_seed(context.seed)
        if not isinstance(source, EnvSpec):
            return source(**kwargs)
        if source.entry_point is None:
            return gymnasium.make_vec(source, kwargs.pop("num_envs", copies), **kwargs)
        if ISAAC_LAB_CONFIG in source.kwargs and "cfg" not in kwargs:
            kwargs["cfg"] = _isaac_lab_config(source, copies, self._choose_device(), context.seed)
        if any(each.entry_point.startswith("mani_skill") for each in source.additional_wrappers):
            kwargs.setdefault("num_envs", copies)
        elif source.max_episode_steps is not None:
            raise ConfigError(
                f"env.id: {source.id} is registered with max_episode_steps, but Gymnasium's TimeLimit cannot reset "
                "one copy. Leave that out, and have the environment truncate its own episodes."
            )
        return gymnasium.make(source, disable_env_checker=True, **kwargs)

    def _choose_device(self) -> str:
        return str(load("policy.devices:choose_device")(self.device, rank=self.local_rank))


def _isaac_lab_config(spec: EnvSpec, copies: int, device: str, seed: int) -> Any:
    named = spec.kwargs[ISAAC_LAB_CONFIG]
    found = pkgutil.resolve_name(named) if isinstance(named, str) else named
    cfg = found() if callable(found) else own_copy(found)
    cfg.scene.num_envs, cfg.sim.device, cfg.seed = copies, "cuda:0" if device == "cuda" else device, seed
    return cfg


def _resetting_itself(env: Any) -> Any:
    """Give a ManiSkill task the wrapper that resets its copies, unless it has that already."""
    ancestry = type(getattr(env, "unwrapped", env)).__mro__
    is_mani_skills = any(each.__module__.startswith("mani_skill.envs") for each in ancestry)
    if is_mani_skills and not isinstance(env, gymnasium.vector.VectorEnv):
        return importlib.import_module("mani_skill.vector.wrappers.gymnasium").ManiSkillVectorEnv(env)
    return env
