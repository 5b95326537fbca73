"""Choosing an evaluation's environments, and checking that the policies fit them. It needs no torch."""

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
from simmaster.envs.building import ProbeResult, probe
from simmaster.envs.from_config import open_experiment
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping, check_patterns, matches
from simmaster.envs.saved_states import UNWRAPPED
from simmaster.errors import ConfigError, SimmasterError
from simmaster.evaluation.filming import Camera, try_filming, with_video
from simmaster.rundir.resume import differences
from simmaster.simulators.placement import most_in_one_process
from simmaster.simulators.probing import call_in_child
from simmaster.spaces.description import Spaces

_MOST_AT_ONCE = 16


def eval_env_count(config: Config, episodes: int) -> int:
    """Return how many environments an evaluation of `episodes` episodes should step at once, in one process."""
    return min(episodes, _MOST_AT_ONCE, most_in_one_process(config))


class EvalEnvs(NamedTuple):
    """How to build the periodic evaluation's environments, and their numbers, which follow the training ones."""

    experiment: Experiment
    numbers: range
    camera: Camera | None = None


@contextmanager
def open_eval_envs(config: Config, mapping: PolicyMapping, check: Callable[[], None]) -> Iterator[EvalEnvs | None]:
    """Yield how to build the evaluation's environments, or None without `eval:`. One is built to catch mistakes."""
    if config.eval is None:
        yield None
        return
    if config.env.tensor is True:  # The run lends its one instance, whose copies are numbered as in training.
        with open_experiment(config) as (_, lent):
            yield EvalEnvs(replace(lent, mode="eval", mapping=mapping, params={}), range(config.env.count))
        return
    with ExitStack() as importable:
        env, mapping = eval_env(config), for_evaluation(mapping, config.eval.random)
        try:
            own, experiment = importable.enter_context(open_experiment(config.model_copy(update={"env": env})))
            if own.env.tensor is True:
                raise ConfigError("it is a tensor environment, which only `simmaster eval` can build for this run.")
            probed = call_in_child(partial(probe, experiment), config.simulators, "it could not be built", check)
            check_playable(probed, mapping)
        except SimmasterError as error:
            raise ConfigError(f"eval.env: {error}") from error.__cause__
        check_random(probed, mapping, mapping.lead, "eval.random")
        count = probed.fixed_size or (
            env.count if "count" in config.eval.env else eval_env_count(config, config.eval.episodes)
        )
        camera = Camera() if config.eval.video else None
        if camera is not None:
            with open_experiment(with_video(own, tried := Camera())) as (_, filmed):
                trial = partial(try_filming, replace(filmed, mapping=mapping), tried)
                call_in_child(trial, config.simulators, "eval.video cannot be recorded", check)
            _, experiment = importable.enter_context(open_experiment(with_video(own, camera)))
        experiment = replace(
            experiment, mode="eval", mapping=mapping, reconfigured=reconfigured(env, config_tree(config.env))
        )
        yield EvalEnvs(experiment, range(config.env.count, config.env.count + count), camera)


def reconfigured(env: EnvConfig, trained: Mapping[str, Any]) -> frozenset[str]:
    """Name the wrappers that an evaluation builds differently from the `trained` config's `env` section.

    `UNWRAPPED` stands for the environment itself. Code is compared by its name, wherever it is imported from.
    """

    def as_built(call: Mapping[str, Any]) -> tuple[str, Any]:
        saved = without_secrets(Document(dump(as_saved(dict(call))), "env").value)
        # The id is a reference, or a placeholder such as "<not saved: Outer.Wrapper, line 3 of env.py>".
        qualified = saved["id"].removeprefix(f"{UNSAVED}: ").partition(",")[0].rstrip(">")
        name = re.split(r"[:.]", qualified)[-1]
        return name, {key: value for key, value in saved["kwargs"].items() if key != "render_mode"}

    def differs(was: tuple[str, Any], now: tuple[str, Any]) -> bool:
        return was[0] != now[0] or any(differences(was[1], now[1], ("env", "kwargs")))

    ours, before = config_tree(env), [as_built(each) for each in trained["wrappers"]]
    names = {now[0] for now in map(as_built, ours["wrappers"]) if all(differs(was, now) for was in before)}
    if trained["id"] is None or differs(as_built(trained), as_built(ours)):
        names.add(UNWRAPPED)
    return frozenset(names)


def for_evaluation(mapping: PolicyMapping, random: Sequence[str]) -> PolicyMapping:
    """Return the policy mapping without self-play, and with agents that match `random` acting at random."""
    return replace(mapping, self_play={}, random=random)


def check_playable(probed: ProbeResult, mapping: PolicyMapping) -> None:
    """Raise if the probed environment's agents or spaces do not fit the policies in `mapping`."""
    if isinstance(probed.found, Spaces) == mapping.several:
        ours, theirs = ("several agents", "one") if mapping.several else ("one agent", "several")
        raise ConfigError(f"the run was made for {ours}, but the environment has {theirs}.")
    if isinstance(probed.found, Spaces):
        probed.found.check_fit(mapping.spaces[mapping.lead])
    else:
        for agent in probed.found:
            mapping.policy_of(agent.name, agent.spaces)


def check_random(probed: ProbeResult, mapping: PolicyMapping, policy: str, key: str) -> None:
    """Raise if a pattern in `mapping.random` matches no agent, or if all of `policy`'s agents would be random."""
    if not mapping.random:
        return
    if isinstance(probed.found, Spaces):
        raise ConfigError(f"{key} is for environments with several agents.")
    check_patterns(mapping.random, probed.found, key)
    if all(
        matches(name, mapping.random) or mapping.policy_of(name, spaces) != policy for name, spaces, _ in probed.found
    ):
        hint = " Score another with --policy." if key == "random" and len(mapping.spaces) > 1 else ""
        raise ConfigError(f"{key} matches every agent of the policy {policy}, so that would have no score.{hint}")
