"""The environments that a policy is evaluated on: which, how many, and whether it fits them. No torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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


class EvalEnvs(NamedTuple):
    """The periodic evaluation's environments. Their numbers follow those of training."""

    experiment: Experiment
    numbers: range


@contextmanager
def open_eval_envs(config: Config, spaces: Spaces, check: Callable[[], None]) -> Iterator[EvalEnvs | None]:
    """None if the config has no `eval`. One environment is built first, so that a mistake shows before the run."""
    if config.eval is None:
        yield None
        return
    with ExitStack() as importable:
        env = eval_env(config)
        try:
            _, experiment = importable.enter_context(open_experiment(config.model_copy(update={"env": env})))
            found, size = try_apart(partial(probe, experiment), config.simulators, "it could not be built", check)
            check_fit(Spaces.build(found), spaces)
        except ConfigError as error:
            raise ConfigError(f"eval.env: {error}") from error.__cause__
        count = size or (env.count if "count" in config.eval.env else how_many(config, config.eval.episodes))
        yield EvalEnvs(replace(experiment, mode="eval"), range(config.env.count, config.env.count + count))


def check_fit(found: Spaces, trained: Spaces) -> None:
    """Another variant of a task may have other bounds on its observations, but nothing else."""

    def form(space: Any) -> dict[str, Any]:
        return {
            each.path: (each.shape, each.dtype) if isinstance(each.space, Box) else each.space for each in leaves(space)
        }

    if form(found.observation) != form(trained.observation) or found.action != trained.action:
        raise ConfigError(f"the environment's spaces are {tuple(found)}, but the policy's are {tuple(trained)}.")
