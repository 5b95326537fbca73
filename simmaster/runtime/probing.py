"""Trying the user's environment before a run. It may hang or crash, so that is done in a process of its own."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from simmaster.config.schema import Config, EnvConfig, SimulatorsConfig
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.countdown import Countdown
from simmaster.launch.limits import usable_cores
from simmaster.launch.process import Process, stop_all
from simmaster.simulators.building import Survey, probe
from simmaster.simulators.cast import Cast, cast_of_one
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import fit_message_size
from simmaster.simulators.seeding import global_generators_kept
from simmaster.wire.masks import MaskLayout
from simmaster.wire.spaces import SpaceError, Spaces, build_space

_Result = TypeVar("_Result")


def find_cast(
    config: Config, experiment: Experiment | None, check: Callable[[], None] = lambda: None
) -> tuple[Config, Cast]:
    """The config, fitted to the environment, and its policies. `check` is called now and then, and may raise."""
    if experiment is None:
        return config, cast_of_one(config, _declared_spaces(config.env))
    survey = try_apart(partial(probe, experiment), config.simulators, "env.id could not be built", check)
    return fitted_to(config, survey)


def fitted_to(config: Config, survey: Survey) -> tuple[Config, Cast]:
    """The config with the settings that the surveyed environment needs, and its policies."""
    cast = survey.cast(config)
    return fit_message_size(survey.fitted(config), cast, usable_cores()), cast


def try_apart(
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
