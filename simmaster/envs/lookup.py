"""Resolving an environment's id to a spec or a callable, through Gymnasium, old Gym, PettingZoo or mjlab."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import ale_py
import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from simmaster.config.references import Reference
from simmaster.config.signatures import names_parameter
from simmaster.errors import ConfigError, brief, nearest, require

_PETTINGZOO = {"classic": "pettingzoo", "butterfly": "pettingzoo", "sisl": "pettingzoo", "mpe": "mpe2"}
"""The namespaces of PettingZoo's ids, and the module that registers each."""

gymnasium.register_envs(ale_py)
gymnasium.register("simmaster/Reach-v0", "simmaster.envs.toys.reach:Reach")
gymnasium.register("simmaster/Recall-v0", "simmaster.envs.toys.recall:Recall")
gymnasium.register("simmaster/Trot-v0", "simmaster.tensor_envs.trot:Trot")
gymnasium.register("simmaster/Trap-v0", "simmaster.envs.toys.trap:Trap", max_episode_steps=200)


def look_up(name: Any, key: str) -> Any:
    """Resolve an id or a `Reference` to a spec or callable; return anything else as it is. `key` is for errors."""
    if not isinstance(name, Reference):
        return _find_registered(name, key) if isinstance(name, str) else name
    module = name.import_module(key)
    if _old_gym_has(name.name) and (name.module.partition(".")[0] == "gym" or name.name not in gymnasium.registry):
        make = sys.modules["gym"].make  # Its checker fails under NumPy 2, and we make the same checks.
        unchecked = {"disable_env_checker": True} if names_parameter(make, "disable_env_checker") else {}
        return partial(make, name.name, **unchecked)
    is_name = all(part.isidentifier() for part in name.name.split("."))
    if not is_name or (not hasattr(module, name.name) and name.name in gymnasium.registry):
        return _find_registered(name.name, key)
    return name.find_callable(module, key)


def creator_of(source: Any) -> Any:
    """Return a spec's entry point as a callable, or None if it cannot be imported. A non-spec is returned as it is."""
    if not isinstance(source, EnvSpec):
        return source
    try:
        entry = source.entry_point or source.vector_entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry
    except Exception:
        return None


def portable(found: Any) -> Any:
    """Return `found` with any `__main__:` entry point loaded, since a child process has another `__main__`."""
    if isinstance(found, EnvSpec) and isinstance(found.entry_point, str) and found.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(found.entry_point)
        return dataclasses.replace(found, entry_point=creator)
    return found


def _old_gym_has(env_id: str) -> bool:
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", ())
    return env_id in getattr(registry, "env_specs", registry)


def _in_pettingzoo(env_id: str, key: str) -> dict[str, Callable[..., Any]]:
    """Return PettingZoo's factories by id, if it is imported or `env_id` needs it. Parallel is preferred to AEC."""
    if (family := env_id.partition("/")[0]) in _PETTINGZOO and "/" in env_id:
        require(f"{key}: {env_id}", "multi-agent", {name: name for name in ("pettingzoo", _PETTINGZOO[family])})
        importlib.import_module(_PETTINGZOO[family])
    registries = (getattr(sys.modules.get("pettingzoo"), f"{kind}_registry", {}) for kind in ("aec", "parallel"))
    return {name: spec.make for registry in registries for name, spec in registry.items()}


def _in_mjlab() -> dict[str, Callable[..., Any]]:
    """Return a factory for each of mjlab's tasks, if its registry has been imported."""
    registry = sys.modules.get("mjlab.tasks.registry")
    return {task: partial(make_mjlab_task, task) for task in registry.list_tasks()} if registry else {}


def make_mjlab_task(task: str, num_envs: int, device: str, play: bool = False, render_mode: str | None = None) -> Any:
    """Build a task from mjlab's registry. With `play`, it has the config that is meant for watching a policy."""
    cfg = importlib.import_module("mjlab.tasks.registry").load_env_cfg(task, play)
    cfg.scene.num_envs = num_envs
    return importlib.import_module("mjlab.envs").ManagerBasedRlEnv(cfg, device, render_mode)


def _find_registered(env_id: str, key: str) -> EnvSpec | Callable[..., Any]:
    registry = gymnasium.registry
    if env_id in registry:
        return registry[env_id]
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        pass
    else:
        if version is None and (newest := find_highest_version(namespace, name)) is not None:
            return registry[f"{env_id}-v{newest}"]
    others = _in_pettingzoo(env_id, key) | _in_mjlab()
    if (found := others.get(env_id) or others.get(re.sub(r"_v(?=\d+$)", "-v", env_id))) is not None:
        return found
    hint = f"If a package registers it, put that module in front, as in my_package:{env_id}."
    if env_id.endswith(".py"):
        hint = f"Name the class or function in that file, as in {env_id}:MyEnv."
    elif match := nearest(env_id, [*registry, *others]):
        hint = f"Did you mean {match!r}? {hint}"
    else:
        hint += " For a class or function, write file.py:name."
    raise ConfigError(f"{key}: there is no environment {brief(env_id)}. {hint}")
