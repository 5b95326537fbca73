"""Resolving a config's `env:` section into the picklable recipe (`Experiment`) that simulators build from."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, cast

from gymnasium.envs.registration import EnvSpec

from simmaster.config.references import Reference, open_callable
from simmaster.config.schema import ATARI_PRESET, AtariConfig, Config, EnvConfig
from simmaster.config.section import with_defaults
from simmaster.config.signatures import check_call, check_keywords, takes
from simmaster.envs.atari.environments import AtariGames, atari_games
from simmaster.envs.base import EnvBuilder
from simmaster.envs.factory import Factory, Maker, wanted_by
from simmaster.envs.group import Experiment
from simmaster.envs.lookup import creator_of, look_up, portable
from simmaster.envs.tensor_factory import TensorFactory
from simmaster.envs.tensor_signs import is_tensor_source
from simmaster.errors import ConfigError, brief

_KEY = "env.id"
_CALL_HINT = (
    " Set its arguments in env.kwargs. Only `context` and `num_envs` are filled in for it, "
    "and with env.tensor=true also `device`."
)
_FOR_ANY_ENVIRONMENT = {"clip_rewards", "life_loss"}
_DETERMINISTIC_VECTORS = 8


@contextmanager
def open_builder(env: EnvConfig, deterministic: bool = False) -> Iterator[EnvBuilder]:
    """Look up `env.id` and the wrappers, and yield an `EnvBuilder` for them. Their code is importable until exit."""
    with ExitStack() as importable:
        name: Any = env.id
        if isinstance(name, str) and ":" in name:
            importable.enter_context((name := Reference.parse(name, _KEY)).importable())
        found = look_up(name, _KEY)
        wrappers: list[Maker] = []
        wrapper_classes = []
        for index, wrapper in enumerate(env.wrappers):
            key = f"env.wrappers.{index}"
            wrapper_classes.append(importable.enter_context(open_callable(wrapper.id, f"{key}.id")))
            check_keywords(wrapper_classes[-1], wrapper.kwargs, key)
            wrappers.append(
                (Reference.parse(wrapper.id, key) if isinstance(wrapper.id, str) else wrapper.id, wrapper.kwargs)
            )
        source = (name if isinstance(name, Reference) else portable(found), env.kwargs)
        if is_tensor_source(found, wrapper_classes) if env.tensor == "auto" else env.tensor:
            yield TensorFactory(source, wrappers, env.info_keys, env.action_bound)
            return
        if env.action_bound is not None:
            raise ConfigError(
                "env.action_bound is for tensor environments. Give this one's action space finite bounds."
            )
        if isinstance(found, EnvSpec) and found.entry_point == "ale_py.env:AtariEnv":
            games = atari_games(found, env.kwargs, env.atari, deterministic)
            yield Factory((games, {}), wrappers, env.info_keys) if wrappers or env.info_keys else games.group
            return
        for key, value in env.atari:
            if key not in _FOR_ANY_ENVIRONMENT and value != AtariConfig.model_fields[key].default:
                raise ConfigError(f"env.atari.{key} is set, but {brief(env.id)} is not one of ale-py's Atari ids.")
        if not isinstance(found, EnvSpec):
            check_call(found, [], dict.fromkeys(wanted_by(found)) | env.kwargs, "env", _CALL_HINT)
        yield Factory(source, wrappers, env.info_keys, refuses_tensors=env.tensor == "auto")


@contextmanager
def open_experiment(config: Config, has_our_policy: bool = True) -> Iterator[tuple[Config, Experiment]]:
    """Yield the config with its environment's defaults filled in, and the `Experiment` that simulators build from.

    With `has_our_policy`, simmaster's policy normalises observations in place of any `NormalizeObservation`.
    """
    with open_builder(config.env, config.run.deterministic) as builder:
        if isinstance(builder, Factory):
            is_format_1 = config.policy.encoding_version == 1
            builder = replace(builder, is_format_1=is_format_1, policy_normalizes=has_our_policy and not is_format_1)
        if isinstance(builder, TensorFactory):
            bound = config.env.action_bound or config.needs.action_bound
            builder = replace(builder, device=config.run.device, action_bound=bound)
            resolved = config.env.model_copy(update={"tensor": True, "action_bound": bound})
            config = config.model_copy(update={"env": resolved})
        elif not isinstance(builder, Factory) or isinstance(builder.source[0], AtariGames):
            atari = with_defaults(config.env.atari, ATARI_PRESET)
            config = config.model_copy(update={"env": config.env.model_copy(update={"atari": atari})})
        env, simulators = config.env, config.simulators
        if config.run.deterministic and simulators.groups == "auto" and _is_sized_by_its_group(builder):
            groups = min(env.count, _DETERMINISTIC_VECTORS)
            if simulators.processes != "auto" and groups < simulators.processes <= env.count:
                raise ConfigError(
                    f"run.deterministic makes {groups} vector environments, too few for simulators.processes "
                    f"({simulators.processes}). Set simulators.groups, and keep it for the runs that should agree."
                )
            fixed = simulators.model_copy(update={"groups": groups})
            config = config.model_copy(update={"simulators": fixed})
        clip, life_loss = env.atari.clip_rewards, env.atari.life_loss
        yield config, Experiment(builder, config.run.seed, clip, life_loss, env.params, info_keys=env.info_keys)


def with_wrapper(builder: EnvBuilder, wrapper: Callable[..., Any], kwargs: dict[str, Any]) -> EnvBuilder:
    """Return the builder with one more, outermost wrapper."""
    factory = builder if isinstance(builder, Factory) else Factory((cast(MethodType, builder).__self__, {}))
    return replace(factory, wrappers=[*factory.wrappers, (wrapper, kwargs)])


def _is_sized_by_its_group(builder: EnvBuilder) -> bool:
    """Whether the factory is passed `num_envs`. Its copies share one seed, so regrouping them changes the episodes."""
    return isinstance(builder, Factory) and "num_envs" in (
        wanted_by(look_up(builder.source[0], _KEY)) - builder.source[1].keys()
    )


def can_take(env: EnvConfig, argument: str) -> bool:
    """Whether the environment's factory accepts this keyword argument."""
    with open_builder(env) as builder:
        source = creator_of(look_up(builder.source[0], _KEY)) if isinstance(builder, Factory | TensorFactory) else None
    return source is None or isinstance(source, AtariGames) or takes(source, argument)
