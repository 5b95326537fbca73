"""The environments that a policy is evaluated on: which, how many, and whether it fits them. No torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.spaces import Box

from simmaster.config.loading import eval_env
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.runtime.probing import try_apart
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import most_in_one_process
from simmaster.simulators.recipes import open_experiment
from simmaster.simulators.simulator import probe
from simmaster.wire.leaves import leaves
from simmaster.wire.spaces import Spaces

_MOST_AT_ONCE = 16


def how_many(config: Config, episodes: int) -> int:
    """The environments to play that many episodes in, in one process."""
    return min(episodes, _MOST_AT_ONCE, most_in_one_process(config))


def periodic_numbers(config: Config) -> range:
    """The numbers of the periodic evaluation's environments, which follow those of training."""
    if config.eval is None:
        return range(config.env.count, config.env.count)
    count = eval_env(config).count if "count" in config.eval.env else how_many(config, config.eval.episodes)
    return range(config.env.count, config.env.count + count)


@contextmanager
def open_eval_experiment(config: Config, spaces: Spaces, check: Callable[[], None]) -> Iterator[Experiment | None]:
    """What the periodic evaluation plays, if there is one. If `eval.env` changes anything, it is tried first."""
    if config.eval is None:
        yield None
        return
    with ExitStack() as importable:
        try:
            _, experiment = importable.enter_context(
                open_experiment(config.model_copy(update={"env": eval_env(config)}))
            )
            if config.eval.env:
                found, _ = try_apart(partial(probe, experiment), config.simulators, "it could not be built", check)
                check_fit(Spaces.build(found), spaces)
        except ConfigError as error:
            raise ConfigError(f"eval.env: {error}") from error.__cause__
        yield replace(experiment, mode="eval")


def check_fit(found: Spaces, trained: Spaces) -> None:
    """Another variant of a task may have other bounds on its observations, but nothing else."""

    def form(space: Any) -> dict[str, Any]:
        return {
            each.path: (each.shape, each.dtype) if isinstance(each.space, Box) else each.space for each in leaves(space)
        }

    if form(found.observation) != form(trained.observation) or found.action != trained.action:
        raise ConfigError(f"the environment's spaces are {tuple(found)}, but the policy's are {tuple(trained)}.")
