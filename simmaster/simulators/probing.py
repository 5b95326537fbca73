"""Trying the user's environment before a run. It may hang or crash, so that is done in a process of its own."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from simmaster.config.schema import Config, EnvConfig, SimulatorsConfig
from simmaster.envs.building import ProbeResult, probe
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping, single_agent_mapping
from simmaster.envs.seeding import global_generators_kept
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.countdown import Countdown
from simmaster.launch.limits import usable_cores
from simmaster.launch.process import Process, stop_all
from simmaster.simulators.placement import fit_message_size
from simmaster.spaces.description import SpaceError, Spaces, build_space
from simmaster.spaces.masks import MaskLayout

_Result = TypeVar("_Result")


def find_policy_mapping(
    config: Config, experiment: Experiment | None, check: Callable[[], None] = lambda: None
) -> tuple[Config, PolicyMapping]:
    """The config, fitted to the environment, and its policies. `check` is called now and then, and may raise."""
    if experiment is None:
        return config, single_agent_mapping(config, _declared_spaces(config.env))
    survey = call_in_child(partial(probe, experiment), config.simulators, "env.id could not be built", check)
    return fitted_to(config, survey)


def fitted_to(config: Config, survey: ProbeResult) -> tuple[Config, PolicyMapping]:
    """The config with the settings that the surveyed environment needs, and its policies."""
    mapping = survey.policy_mapping(config)
    return fit_message_size(survey.fitted(config), mapping, usable_cores()), mapping


def call_in_child(
    trial: Callable[[], _Result], settings: SimulatorsConfig, failure: str, check: Callable[[], None] = lambda: None
) -> _Result:
    """What `trial` returns, or a `ConfigError` that begins with `failure`. With `processes: 0` it runs here."""
    if settings.processes == 0:
        try:
            with global_generators_kept():
                return trial()
        except SimmasterError as error:
            raise ConfigError(f"{failure}: {error}") from error.__cause__
    process = Process("the environment", trial)
    try:
        countdown = Countdown(settings.startup_seconds)
        while not process.wait(0.05):
            check()
            if countdown.expired():
                raise ConfigError(
                    f"{failure} within simulators.startup_seconds ({settings.startup_seconds:g}). "
                    f"It is here:\n{process.stack()}"
                )
    finally:
        stop_all([process])
    if process.failure is not None:
        raise ConfigError(f"{failure}: {process.failure}")
    result: _Result = process.result
    return result


def _declared_spaces(env: EnvConfig) -> Spaces:
    built = []
    try:
        for key in ("observation_space", "action_space"):
            built.append(build_space(getattr(env, key)))
        MaskLayout(spaces := Spaces(*built))
    except SpaceError as error:
        raise ConfigError(f"env.{key}: {error}") from None
    return spaces
