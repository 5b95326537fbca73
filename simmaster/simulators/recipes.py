"""From `env:` in a config to a recipe that builds those environments in any process."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, load_env_creator, parse_env_id

from simmaster.config.defaults import for_atari
from simmaster.config.references import Reference
from simmaster.config.schema import AtariConfig, Config, EnvConfig
from simmaster.errors import ConfigError, brief, nearest, suggest
from simmaster.simulators.atari import AtariEnvironments, emulator_options, is_atari
from simmaster.simulators.environments import Recipe
from simmaster.simulators.group import Experiment
from simmaster.simulators.gym import GymEnvironments

_KEY = "env.id"
_FOR_ANY_ENVIRONMENT = {"clip_rewards", "life_loss"}


@contextmanager
def open_recipe(env: EnvConfig) -> Iterator[Recipe]:
    """Look `env.id` up, without building anything. The user's code stays importable until the block ends."""
    reference = Reference.parse(env.id, _KEY) if isinstance(env.id, str) and ":" in env.id else None
    with reference.importable() if reference else nullcontext():
        found = _look_up(reference) if reference else _spec(env.id) if isinstance(env.id, str) else env.id
        if isinstance(found, EnvSpec) and is_atari(found):
            yield partial(AtariEnvironments, emulator_options(found, env.kwargs, env.atari))
            return
        for key, value in env.atari:
            if key not in _FOR_ANY_ENVIRONMENT and value != AtariConfig.model_fields[key].default:
                raise ConfigError(f"env.atari.{key} is set, but {brief(env.id)} is not one of ale-py's Atari ids.")
        if not isinstance(found, EnvSpec):
            _check_kwargs(found, env.kwargs)
        yield partial(GymEnvironments, partial(_make, reference or _portable(found), env.kwargs))


@contextmanager
def open_experiment(config: Config) -> Iterator[tuple[Config, Experiment]]:
    """The config with the defaults that its environment implies, and what a simulator needs of it."""
    with open_recipe(config.env) as recipe:
        if isinstance(recipe, partial) and recipe.func is AtariEnvironments:
            config = for_atari(config)
        yield config, Experiment(recipe, config.run.seed, config.env.atari.clip_rewards, config.env.atari.life_loss)


def _check_kwargs(factory: Any, kwargs: Mapping[str, Any]) -> None:
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in kwargs.keys() - parameters.keys():
            raise ConfigError(f"env.kwargs: the environment takes no {name!r}. {suggest(name, parameters)}".strip())


def _make(source: Any, kwargs: Mapping[str, Any]) -> Any:
    if isinstance(source, Reference):  # Looked up again in the simulator, which is surer than pickling what it names.
        source = _look_up(source)
    return (
        gymnasium.make(source, disable_env_checker=True, **kwargs) if isinstance(source, EnvSpec) else source(**kwargs)
    )


def _portable(found: Any) -> Any:
    """A child process has another `__main__`, so an entry point that names ours must travel as an object."""
    if isinstance(found, EnvSpec) and isinstance(found.entry_point, str) and found.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(found.entry_point)
        return dataclasses.replace(found, entry_point=creator)
    return found


def _look_up(reference: Reference) -> Any:
    """A callable in the module, or an id that importing the module registers."""
    module = reference.import_module(_KEY)
    is_name = all(part.isidentifier() for part in reference.name.split("."))
    if not is_name or (not hasattr(module, reference.name) and reference.name in gymnasium.registry):
        return _spec(reference.name)
    found = reference.find_in(module, _KEY)
    if not callable(found):
        raise ConfigError(f"{_KEY}: {reference.name} is {brief(found)}, not a class or function that builds one.")
    return found


def _spec(env_id: str) -> EnvSpec:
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
    if env_id.endswith(".py"):
        hint = f"Name the class or function in that file, as in {env_id}:MyEnv."
    elif match := nearest(env_id, registry):
        hint = f"Did you mean {match!r}?"
    else:
        hint = "For one of your own, write file.py:name, or module:Id if importing the module registers it."
    raise ConfigError(f"{_KEY}: there is no environment {env_id!r}. {hint}")
