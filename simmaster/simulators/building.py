"""Building a group of either kind, and finding out which kind an environment makes."""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.simulators.cast import Agent, Cast, cast_of_one, cast_of_several
from simmaster.simulators.environments import Context
from simmaster.simulators.faults import naming_faults
from simmaster.simulators.games_group import GamesGroup
from simmaster.simulators.group import Experiment, Group
from simmaster.simulators.placement import fit_vector_size
from simmaster.wire.spaces import Spaces

AnyGroup = Group | GamesGroup


class Survey(NamedTuple):
    """What one environment shows of itself. It is picklable, whatever its spaces' classes were."""

    found: Spaces | list[Agent]
    """Its spaces, or its agents if it has several."""
    fixed_size: int | None
    """Its number of environments, if it is a vector environment whose size cannot be chosen."""
    is_vector: bool
    observation_clip: float | None
    """If the policy takes over from a `NormalizeObservation`: where its results were clipped, or infinity."""

    def fitted(self, config: Config) -> Config:
        """The config, with the settings that this environment needs."""
        config = fit_vector_size(config, self.fixed_size)
        if self.observation_clip is None:
            return config
        changes: dict[str, object] = {"normalize_observations": True}
        if self.observation_clip < math.inf and "observation_clip_range" not in config.policy.model_fields_set:
            changes["observation_clip_range"] = self.observation_clip
        return config.model_copy(update={"policy": config.policy.model_copy(update=changes)})

    def cast(self, config: Config) -> Cast:
        """The policies that the config gives it."""
        if self.is_vector and getattr(config.algorithm, "episode_timestep_limit", None) and config.evolves:
            raise ConfigError("algorithm.episode_timestep_limit cannot reach inside a vector environment. Set its own.")
        return (
            cast_of_one(config, self.found) if isinstance(self.found, Spaces) else cast_of_several(config, self.found)
        )


def build_group(
    experiment: Experiment, numbers: Sequence[int], incarnation: int, pulse: Callable[[], None] = lambda: None
) -> AnyGroup:
    """The environments with these numbers. `pulse` is called after each piece of work that may be slow."""
    contexts = [Context(number, experiment.seed_for(number, incarnation), experiment.mode) for number in numbers]
    with naming_faults(numbers, 0):
        built = experiment.recipe(contexts, pulse)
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


def take_states(group: AnyGroup, numbers: Sequence[int]) -> dict[int, bytes]:
    """The states that the group's environments have given since the last call, by their `numbers`."""
    return {numbers[place]: state for place, state in group.saved_states.take().items()}


def load_states(
    group: AnyGroup, numbers: Sequence[int], states: Mapping[int, bytes], fresh: Container[str] = ()
) -> None:
    """Restore the environments that have one of these states, by number. See `SavedStates.load` for `fresh`."""
    by_place = {place: states[number] for place, number in enumerate(numbers) if number in states}
    group.saved_states.load(by_place, fresh)


def survey(group: AnyGroup) -> Survey:
    """Look at a group's spaces or agents. One with several agents is reset for that."""
    found = group.survey() if isinstance(group, GamesGroup) else Spaces.build(group.spaces.describe())
    return Survey(found, group.fixed_size, group.is_vector, group.observation_clip)


def probe(experiment: Experiment) -> Survey:
    """Build one environment, to look at it."""
    with closing(build_group(replace(experiment, mode="probe"), [0], 0)) as group:
        return survey(group)
