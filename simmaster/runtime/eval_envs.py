"""The environments that a policy is evaluated on: which, how many, and whether it fits them. No torch."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from simmaster.config.loading import config_tree, eval_env
from simmaster.config.schema import Config, EnvConfig
from simmaster.config.secrets import as_saved, without_secrets
from simmaster.config.yaml_text import UNSAVED, Document, dump
from simmaster.errors import ConfigError, SimmasterError
from simmaster.runtime.changes import differences
from simmaster.runtime.probing import try_apart
from simmaster.simulators.building import Survey, probe
from simmaster.simulators.cast import Cast, check_patterns, matches
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import most_in_one_process
from simmaster.simulators.recipes import open_experiment
from simmaster.simulators.saved_states import UNWRAPPED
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
def open_eval_envs(config: Config, cast: Cast, check: Callable[[], None]) -> Iterator[EvalEnvs | None]:
    """None if the config has no `eval`. One environment is built first, so that a mistake shows before the run."""
    if config.eval is None:
        yield None
        return
    with ExitStack() as importable:
        env, cast = eval_env(config), for_evaluation(cast, config.eval.random)
        try:
            _, experiment = importable.enter_context(open_experiment(config.model_copy(update={"env": env})))
            survey = try_apart(partial(probe, experiment), config.simulators, "it could not be built", check)
            check_survey(survey, cast)
        except SimmasterError as error:
            raise ConfigError(f"eval.env: {error}") from error.__cause__
        check_random(survey, cast, cast.lead, "eval.random")
        count = survey.fixed_size or (
            env.count if "count" in config.eval.env else how_many(config, config.eval.episodes)
        )
        experiment = replace(
            experiment, mode="eval", cast=cast, reconfigured=reconfigured(env, config_tree(config.env))
        )
        yield EvalEnvs(experiment, range(config.env.count, config.env.count + count))


def reconfigured(env: EnvConfig, trained: Mapping[str, Any]) -> frozenset[str]:
    """The wrappers, by name, that an evaluation builds otherwise than the `trained` section of the config did.

    `UNWRAPPED` stands for the environment itself. Code that is only named again, from wherever, is the same.
    """

    def as_built(call: Mapping[str, Any]) -> tuple[str, Any]:
        saved = without_secrets(Document(dump(as_saved(dict(call))), "env").value)
        name = re.split(r"[:.]", saved["id"].removeprefix(f"{UNSAVED}: ").partition(",")[0].rstrip(">"))[-1]
        return name, {key: value for key, value in saved["kwargs"].items() if key != "render_mode"}

    def differs(was: tuple[str, Any], now: tuple[str, Any]) -> bool:
        return was[0] != now[0] or any(differences(was[1], now[1], ("env", "kwargs")))

    ours, before = config_tree(env), [as_built(each) for each in trained["wrappers"]]
    names = {now[0] for now in map(as_built, ours["wrappers"]) if all(differs(was, now) for was in before)}
    return frozenset(
        names | {UNWRAPPED} if trained["id"] is None or differs(as_built(trained), as_built(ours)) else names
    )


def for_evaluation(cast: Cast, random: Sequence[str]) -> Cast:
    """The cast of an evaluation: no snapshot plays, and the `random` agents play by chance."""
    return replace(cast, self_play={}, random=random)


def check_survey(survey: Survey, cast: Cast) -> None:
    """Refuse an environment that these policies could not play."""
    if isinstance(survey.found, Spaces) == cast.several:
        ours, theirs = ("several agents", "one") if cast.several else ("one agent", "several")
        raise ConfigError(f"the run was made for {ours}, but the environment has {theirs}.")
    if isinstance(survey.found, Spaces):
        check_fit(survey.found, cast.spaces[cast.lead])
        return
    for agent in survey.found:
        cast.policy_of(agent.name, agent.spaces)


def check_random(survey: Survey, cast: Cast, policy: str, key: str) -> None:
    """Refuse patterns for random agents that match nobody, or that leave `policy` nobody to play."""
    if not cast.random:
        return
    if isinstance(survey.found, Spaces):
        raise ConfigError(f"{key} is for environments with several agents.")
    check_patterns(cast.random, survey.found, key)
    if all(matches(name, cast.random) or cast.policy_of(name, spaces) != policy for name, spaces, _ in survey.found):
        hint = " Score another with --policy." * (key == "random" and len(cast.spaces) > 1)
        raise ConfigError(f"{key} matches every agent of the policy {policy}, so that would have no score.{hint}")


def check_fit(found: Spaces, trained: Spaces) -> None:
    """Another variant of a task may have other bounds on its observations, but nothing else."""
    if not found.fit(trained):
        raise ConfigError(f"the environment's spaces are {tuple(found)}, but the policy's are {tuple(trained)}.")
