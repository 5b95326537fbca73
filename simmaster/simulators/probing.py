"""Building one environment in a child process to find its spaces or agents, since it may hang or crash."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar, cast

from simmaster.config.schema import Config, EnvConfig, SimulatorsConfig
from simmaster.envs.building import ProbeResult, probe
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping, single_agent_mapping
from simmaster.envs.seeding import global_generators_kept
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.child import ChildError, ChildTimeout, SupervisedChild
from simmaster.launch.limits import usable_cores
from simmaster.simulators.placement import fit_message_size
from simmaster.spaces.description import SpaceError, Spaces, build_space
from simmaster.spaces.masks import MaskLayout

_Result = TypeVar("_Result")


def find_policy_mapping(
    config: Config, experiment: Experiment | None, check: Callable[[], None] = lambda: None
) -> tuple[Config, PolicyMapping]:
    """Probe the environment. Return the adjusted config, and which policy plays each agent. `check` may abort it."""
    if experiment is None:
        return config, single_agent_mapping(config, _declared_spaces(config.env))
    probed = call_in_child(partial(probe, experiment), config.simulators, "env.id could not be built", check)
    return fit_config(config, probed)


def fit_config(config: Config, probed: ProbeResult) -> tuple[Config, PolicyMapping]:
    """Return the config adjusted to the environment's sizes and normalisation, and which policy plays each agent."""
    mapping = probed.policy_mapping(config)
    return fit_message_size(probed.fitted(config), mapping, usable_cores()), mapping


def call_in_child(
    trial: Callable[[], _Result], settings: SimulatorsConfig, failure: str, check: Callable[[], None] = lambda: None
) -> _Result:
    """Run `trial` in a child process, or inline with `processes: 0`, and return its result.

    If it fails or times out, raise a `ConfigError` that begins with `failure`. `check` is polled, and may raise.
    """
    if settings.processes == 0:
        try:
            with global_generators_kept():
                return trial()
        except SimmasterError as error:
            raise ConfigError(f"{failure}: {error}") from error.__cause__
    seconds = settings.startup_seconds
    with closing(SupervisedChild("the environment", lambda parent: trial)) as child:
        try:
            return cast(_Result, child.call("__call__", timeout=seconds, check=check))
        except ChildTimeout as stack:
            limit = f"simulators.startup_seconds ({seconds:g})"
            raise ConfigError(f"{failure} within {limit}. It is here:\n{stack}") from None
        except ChildError as error:
            raise ConfigError(f"{failure}: {error}") from None


def _declared_spaces(env: EnvConfig) -> Spaces:
    built = []
    try:
        for key in ("observation_space", "action_space"):
            built.append(build_space(getattr(env, key)))
        MaskLayout(spaces := Spaces(*built))
    except SpaceError as error:
        raise ConfigError(f"env.{key}: {error}") from None
    return spaces
