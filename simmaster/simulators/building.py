"""Building a group of either kind, and finding out which kind an environment makes."""

from collections.abc import Callable, Sequence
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
from simmaster.wire.spaces import Spaces

AnyGroup = Group | GamesGroup


class Survey(NamedTuple):
    """What one environment shows of itself. It is picklable, whatever its spaces' classes were."""

    found: Spaces | list[Agent]
    """Its spaces, or its agents if it has several."""
    fixed_size: int | None
    """Its number of environments, if it is a vector environment whose size cannot be chosen."""
    is_vector: bool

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
        on_failure.pop_all()
    return group


def survey(group: AnyGroup) -> Survey:
    """Look at a group's spaces or agents. One with several agents is reset for that."""
    found = group.survey() if isinstance(group, GamesGroup) else Spaces.build(group.spaces.describe())
    return Survey(found, group.fixed_size, group.is_vector)


def probe(experiment: Experiment) -> Survey:
    """Build one environment, to look at it."""
    with closing(build_group(replace(experiment, mode="probe"), [0], 0)) as group:
        return survey(group)
