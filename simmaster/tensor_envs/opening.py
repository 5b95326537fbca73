"""Building a run's one tensor environment, and fitting the config to it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from gymnasium import spaces

from simmaster.config.algorithms import OnPolicyConfig, needs_of
from simmaster.config.schema import AtariConfig, Config, SimulatorsConfig
from simmaster.config.section import with_defaults
from simmaster.envs.base import Context, naming_faults
from simmaster.envs.group import Experiment
from simmaster.envs.seeding import global_generators_kept
from simmaster.envs.tensor_factory import TensorFactory
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.ranks import Rank

if TYPE_CHECKING:
    from simmaster.tensor_envs.adapter import TensorEnv

_CRITIC = "critic"
_STEPS_BETWEEN_EVALUATIONS = 5000  # Of each copy. An evaluation stops them all for an episode.
_IN_THIS_PROCESS = "which is built once, in the run's own process"
_REFUSED_SIMULATOR_KEYS = {
    "launcher": "To use several machines, start a rank on each with torchrun.",
    "listen": "No remote host or outside simulator can join it. For several machines, use torchrun.",
    "max_restarts": "It cannot be restarted. Repeat the command to resume from the last checkpoint.",
    "processes": "Its copies are env.count.",
    "groups": "Its copies are env.count.",
}


@contextmanager
def _callers_generators_kept() -> Iterator[None]:
    """Restore the global random generators, which are seeded for the environment, without importing torch."""
    with ExitStack() as kept:
        kept.enter_context(global_generators_kept())
        if (torch := sys.modules.get("torch")) is not None:
            kept.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        yield


@contextmanager
def open_tensor_env(config: Config, experiment: Experiment, rank: Rank) -> Iterator[tuple[Config, "TensorEnv"]]:
    """Build this rank's environment, and yield the config that is fitted to it. Any failure is a `ConfigError`."""
    _refuse_what_cannot_apply(config)
    assert isinstance(experiment.builder, TensorFactory)
    factory = replace(experiment.builder, local_rank=rank.local_number if rank.of > 1 else None)
    context = Context(rank.number, experiment.seed_for(rank.number, 0), experiment.mode)
    with _callers_generators_kept(), closing(_build(factory, rank.share(config).env.count, context)) as env:
        try:
            env.set_params(experiment.params)
        except SimmasterError as error:
            raise ConfigError(f"env.{error}") from None
        yield _fitted(config, env, rank), env


def _build(factory: TensorFactory, copies: int, context: Context) -> "TensorEnv":
    try:
        with naming_faults(None, 0):
            env: TensorEnv = factory.build(copies, context)
    except ConfigError:
        raise
    except SimmasterError as error:
        raise ConfigError(f"env.id could not be built: {error}") from error.__cause__
    return env


def _refuse_what_cannot_apply(config: Config) -> None:
    config.needs.check_supports("a tensor environment")
    for key, advice in _REFUSED_SIMULATOR_KEYS.items():
        if getattr(config.simulators, key) not in (SimulatorsConfig.model_fields[key].default, 0):
            raise ConfigError(
                f"simulators.{key} cannot be used with a tensor environment, {_IN_THIS_PROCESS}. {advice}"
            )
    evaluation = config.eval
    for key, is_used, advice in (
        ("master", config.master, "Its steps pass through no master. Shape rewards in a wrapper."),
        ("env.atari", dict(config.env.atari) != dict(AtariConfig()), "Clip rewards in a wrapper."),
        ("eval.env", evaluation and evaluation.env, "A run evaluates on its one instance. Use `simmaster eval`."),
        ("eval.video", evaluation and evaluation.video, "Use `simmaster eval --video`."),
        ("eval with run.deterministic", evaluation and config.run.deterministic, "Use `simmaster eval` afterwards."),
    ):
        if is_used:
            raise ConfigError(f"{key} cannot be used with a tensor environment. {advice}")


def _fitted(config: Config, env: "TensorEnv", rank: Rank) -> Config:
    """Return the config with the environment's number of copies and its `critic` group, and defaults to suit them."""
    count, asked = env.copies * rank.of, config.run.device
    if asked != "auto" and asked not in (env.device.type, str(env.device)):
        raise ConfigError(
            f"run.device is {asked}, but the environment's tensors are on {env.device}, and the policy must be too. "
            "Leave run.device out, or give the environment's constructor a parameter named device."
        )
    if count != config.env.count and "count" in config.env.model_fields_set:
        message = "env.count becomes %d in place of %d, since the environment has chosen its own number of copies."
        logging.getLogger("simmaster").warning(message, count, config.env.count)
    keys = config.algorithm
    if isinstance(keys, OnPolicyConfig) and keys.batch_size not in ("auto", count * keys.segment_steps):
        message = "algorithm.batch_size (%s) is not used: a tensor environment's batch is one segment of each copy."
        logging.getLogger("simmaster").warning(message, keys.batch_size)
    changes = {
        "env": config.env.model_copy(update={"count": count}),
        "algorithm": needs_of(config.algorithm).for_tensor_environment(count),
    }
    groups = env.spaces.observation
    if isinstance(groups, spaces.Dict) and _CRITIC in groups.spaces and len(groups) > 1 and not config.policy.class_:
        changes["policy"] = with_defaults(config.policy, {"critic_only": [_CRITIC]})
    if config.eval is not None:
        every = max(config.eval.interval(config.run.steps), _STEPS_BETWEEN_EVALUATIONS * count)
        changes["eval"] = with_defaults(config.eval, {"every_steps": every, "episodes": env.copies})
    return config.model_copy(update=changes)
