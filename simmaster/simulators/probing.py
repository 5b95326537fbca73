"""Building one environment in a child process to find its spaces and time its steps, since it may hang or crash."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar, cast

from simmaster.config.schema import Config, EnvConfig, SimulatorsConfig
from simmaster.envs.building import ProbeResult, probe
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping, single_agent_mapping
from simmaster.envs.seeding import global_generators_kept
from simmaster.envs.timing import FIRST_STEP_SECONDS, PATIENCE_SECONDS, TimedProbe, Timing
from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.child import ChildError, ChildTimeout, SupervisedChild
from simmaster.simulators.placement import follows_timing
from simmaster.spaces.description import SpaceError, Spaces, build_space
from simmaster.spaces.masks import MaskLayout
from simmaster.wire.codec import WireError, dumps, loads

_Result = TypeVar("_Result")
_NOT_BUILT = "env.id could not be built"
_RESET_SECONDS = 3.0  # An environment whose first reset takes longer is not timed.


def probe_environment(
    config: Config, experiment: Experiment | None, check: Callable[[], None] = lambda: None
) -> tuple[Config, PolicyMapping, Timing | None]:
    """Do as `find_policy_mapping` does, and time the environment too if the number of processes follows from that."""
    if experiment is None or not follows_timing(config):
        return *find_policy_mapping(config, experiment, check), None
    probed, timing = probe_and_time(lambda: nullcontext(experiment), config, _NOT_BUILT, check)
    return *fit_config(config, probed), timing


def find_policy_mapping(
    config: Config, experiment: Experiment | None, check: Callable[[], None] = lambda: None
) -> tuple[Config, PolicyMapping]:
    """Probe the environment. Return the adjusted config, and which policy plays each agent. `check` may abort it."""
    if experiment is None:
        return config, single_agent_mapping(config, _declared_spaces(config.env))
    probed = call_in_child(partial(probe, experiment), config.simulators, _NOT_BUILT, check)
    return fit_config(config, probed)


def fit_config(config: Config, probed: ProbeResult) -> tuple[Config, PolicyMapping]:
    """Return the config adjusted to the environment's sizes and normalisation, and which policy plays each agent."""
    mapping = probed.policy_mapping(config)
    try:
        loads(dumps([spaces.describe() for spaces in mapping.roles.values()], compress=False))
    except WireError:
        raise ConfigError(
            "the environment's spaces have too many different bounds to be sent to the master. "
            "Give each large Box the same bounds throughout, or bounds for each channel."
        ) from None
    return probed.fitted(config), mapping


def probe_and_time(
    open_experiment: Callable[[], AbstractContextManager[Experiment]],
    config: Config,
    failure: str,
    check: Callable[[], None],
) -> tuple[ProbeResult, Timing | None]:
    """Build one environment in a child process, failing as `call_in_child` does, and then time a few of its steps.

    The timing is None if the environment raises, crashes or hangs once it is built. That is never an error here.
    """
    seconds, timing = config.simulators.startup_seconds, None
    with closing(SupervisedChild("the environment", lambda parent: TimedProbe(open_experiment))) as child:
        with _as_config_error(failure, seconds):
            probed: ProbeResult = child.call("build", timeout=seconds, check=check)
        mapping = replace(probed.policy_mapping(config), self_play={})
        with suppress(ChildError):
            if child.call("reset", mapping, timeout=_RESET_SECONDS, check=check):
                timing = child.call("time_steps", timeout=FIRST_STEP_SECONDS + 1.5 * PATIENCE_SECONDS, check=check)
    return probed, timing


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
    with closing(SupervisedChild("the environment", lambda parent: trial)) as child, _as_config_error(failure, seconds):
        return cast(_Result, child.call("__call__", timeout=seconds, check=check))


@contextmanager
def _as_config_error(failure: str, startup_seconds: float) -> Iterator[None]:
    try:
        yield
    except ChildTimeout as stack:
        limit = f"simulators.startup_seconds ({startup_seconds:g})"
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
