"""`build_group` and `probe`: building a batch of environments to step, or a single one to find its spaces."""

import logging
import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from simmaster.config.schema import Config
from simmaster.envs.base import Context, naming_faults
from simmaster.envs.group import Experiment, Group, GroupStep
from simmaster.envs.multiagent.group import GamesGroup, GamesStep
from simmaster.envs.multiagent.policy_mapping import Agent, PolicyMapping, multi_agent_mapping, single_agent_mapping
from simmaster.errors import ConfigError
from simmaster.spaces.description import Spaces

AnyGroup = Group | GamesGroup
AnyStep = GroupStep | GamesStep


class ProbeResult(NamedTuple):
    """One environment's spaces or agents, vector size and normalisation. It pickles, even with custom spaces."""

    found: Spaces | list[Agent]  # Its spaces, or its agents if it has several.
    fixed_size: int | None  # This and the next two are as in `Environments`.
    is_vector: bool
    observation_clip: float | None

    def fitted(self, config: Config) -> Config:
        """Return the config with the vector size and normalisation that this environment needs."""
        config = fit_vector_size(config, self.fixed_size)
        if self.observation_clip is None:
            return config
        changes: dict[str, object] = {"normalize_observations": True}
        if self.observation_clip < math.inf and "observation_clip_range" not in config.policy.model_fields_set:
            changes["observation_clip_range"] = self.observation_clip
        return config.model_copy(update={"policy": config.policy.model_copy(update=changes)})

    def policy_mapping(self, config: Config) -> PolicyMapping:
        """Assign the environment's agents to the config's policies."""
        if self.is_vector:
            config.needs.check_vector_environment()
        if isinstance(self.found, Spaces):
            return single_agent_mapping(config, self.found)
        return multi_agent_mapping(config, self.found)


def build_group(
    experiment: Experiment, numbers: Sequence[int], incarnation: int, pulse: Callable[[], None] = lambda: None
) -> AnyGroup:
    """Build the environments with these run-wide `numbers`, as a group that is stepped together.

    `incarnation`, the simulator's restart count, varies the seeds. `pulse` is a heartbeat, called after slow work.
    """
    contexts = [Context(number, experiment.seed_for(number, incarnation), experiment.mode) for number in numbers]
    with naming_faults(numbers, 0):
        built = experiment.builder(contexts, pulse)
    if isinstance(built, list):
        group: AnyGroup = GamesGroup(experiment, numbers, built, [context.seed for context in contexts], pulse)
    else:
        group = Group(experiment, numbers, built)
    with ExitStack() as on_failure:
        on_failure.callback(group.close)
        if isinstance(group, GamesGroup) and experiment.life_loss:
            raise ConfigError(
                "env.atari.life_loss cannot be used with several agents. End their episodes in a wrapper."
            )
        group.set_params(experiment.params)
        if experiment.mode == "eval":
            group.saved_states.stop_noting()
        on_failure.pop_all()
    return group


def load_states(
    group: AnyGroup, numbers: Sequence[int], states: Mapping[int, bytes], fresh: Container[str] = ()
) -> None:
    """Restore saved `states`, keyed by environment number, except to the wrapper classes named in `fresh`."""
    by_place = {place: states[number] for place, number in enumerate(numbers) if number in states}
    group.saved_states.load(by_place, fresh)


def probe_group(group: AnyGroup) -> ProbeResult:
    """Return the spaces of built environments, or the agents of multi-agent ones, which takes a reset."""
    found = group.known_agents() if isinstance(group, GamesGroup) else Spaces.build(group.spaces.describe())
    return ProbeResult(found, group.fixed_size, group.is_vector, group.observation_clip)


def probe(experiment: Experiment) -> ProbeResult:
    """Build one environment, find its spaces or agents, and close it."""
    with closing(build_group(replace(experiment, mode="probe"), [0], 0)) as group:
        return probe_group(group)


def fit_vector_size(config: Config, size: int | None) -> Config:
    """Return the config with `env.count` and `simulators.groups` fitted to vector environments of a fixed `size`."""
    if size is None:
        return config
    env, simulators = config.env, config.simulators
    groups = max(math.ceil(env.count / size), 0 if simulators.processes == "auto" else simulators.processes)
    if simulators.groups not in ("auto", groups):
        raise ConfigError(
            f"simulators.groups is {simulators.groups}, but each vector environment of {size} is a group, "
            f"and env.count needs {groups}. Leave simulators.groups out."
        )
    if groups * size != env.count and "count" in env.model_fields_set:
        message = "env.count becomes %d in place of %d, since each vector environment holds %d."
        logging.getLogger("simmaster").warning(message, groups * size, env.count, size)
    env, simulators = env.model_copy(update={"count": groups * size}), simulators.model_copy(update={"groups": groups})
    return config.model_copy(update={"env": env, "simulators": simulators})
