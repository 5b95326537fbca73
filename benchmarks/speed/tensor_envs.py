"""A tensor environment: PPO's speed, and the steps that it needs, beside rsl_rl's."""

import math
import statistics
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from simmaster.config.loading import load_config

from speed import peers
from speed.peers import RSL_RL
from speed.tables import OURS, Contender, Missing, Ratio, Sample, Table, interleave
from speed.watching import running
from speed.work import Work

_TROT = Work("Trot", "legged.yaml", {})
_UPDATES, _LAST = 30, 3


def tensor(options) -> Iterator[Table]:
    """PPO with legged.yaml on 4,096 copies of simmaster/Trot-v0, beside rsl_rl. Each round has another seed."""
    job = _TROT.job | {"hidden": load_config(_TROT.config).policy.network_kwargs["hidden"], "device": options.device}
    curves: dict[str, list[list[dict]]] = {OURS: [], RSL_RL.name: []}

    def contender(name: str, python: str | Path, settings: dict) -> Contender:
        seeds = count()

        def measure() -> Sample:
            with running(python, RSL_RL.script, job | settings | {"seed": next(seeds)}) as run:
                run.wait_for(lambda reports: len(reports) > 1)
                warm_up = run.reports[:-1]
                sample = run.rate_from_now("steps", 0, _UPDATES - len(warm_up))
            curves[name].append([*warm_up, *run.reports][:_UPDATES])
            sample.details["last_return"] = statistics.fmean(each["score"] for each in curves[name][-1][-_LAST:])
            return sample

        return Contender(measure, peers.describe(settings))

    contenders = {OURS: contender(OURS, sys.executable, {}), RSL_RL.name: Missing("Add --install-peers.")}
    if python := RSL_RL.python(options.peers):
        contenders[RSL_RL.name] = contender(RSL_RL.name, python, peers.best_settings(RSL_RL, options.peers, job))
    table = interleave("PPO on 4,096 copies of Trot", contenders, options.rounds, "steps a second at equal work")
    table.compare(OURS, RSL_RL.name, at_least=1.5)
    if python:
        target = table.median(RSL_RL.name, "last_return")
        ours, theirs = (statistics.median(_steps_to(target, curve) for curve in each) for each in curves.values())
        table.ratios.append(Ratio(f"{OURS} ÷ {RSL_RL.name}, in steps to its last return", ours / theirs, at_most=1))
    yield table


def _steps_to(score: float, curve: list[dict]) -> float:
    return next((each["steps"] for each in curve if each["score"] >= score), math.inf)
