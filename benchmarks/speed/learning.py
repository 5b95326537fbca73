"""Wall time to a score, from the start of the command."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

from simmaster.config.loading import load_config

from speed.earlier import config_changes
from speed.ours import time_to_score, warm_caches
from speed.peers import SB3, best_settings, describe
from speed.tables import OURS, Contender, Missing, Sample, Table, interleave
from speed.versions import TODAY, Version, both
from speed.watching import Run, running
from speed.work import PONG, RECIPE, Work

CARTPOLE_SCORE, PONG_SCORE, STANDARD_STEPS = 475, 18, 60_000
COLD = f"{OURS}, cold cache"
_UNIT = "seconds from the command's start"
_ZOO = PONG.but({"env.count": 8, "algorithm.segment_steps": 128})  # The Atari settings of Stable-Baselines3's RL Zoo.


def first_result(options) -> Iterator[Table]:
    """cartpole.yaml to a return of 475, with the kernels' cache warm and cold, beside the earlier commit."""
    work, earlier = Work("CartPole", "cartpole.yaml", {}), options.earlier
    contenders = both(earlier, partial(_warm_run, work, CARTPOLE_SCORE))
    contenders = {OURS: contenders.pop(OURS), COLD: Contender(partial(_cold_run, work)), **contenders}
    seeds = 2 * options.rounds - 1  # A seed's luck adds to the machine's noise.
    table = interleave(f"cartpole.yaml to {CARTPOLE_SCORE}", _seeded(contenders), seeds, _UNIT)
    if earlier:
        table.compare(OURS, earlier.name, at_most=earlier.mark(0.5))
        table.compare(COLD, earlier.name, at_most=earlier.mark(1))
        table.remarks += config_changes(work, earlier)
    yield table


def learning(options) -> Iterator[Table]:
    """atari.yaml to +18 on Pong, beside the earlier commit with its own atari.yaml. Each seed takes minutes."""
    work, earlier = RECIPE.but({"run.device": options.device, "run.precision": "fp32"}), options.earlier
    contenders = _seeded(both(earlier, partial(_warm_run, work, PONG_SCORE)))
    table = interleave(f"atari.yaml to +{PONG_SCORE} on Pong", contenders, options.rounds, _UNIT)
    if earlier:
        table.compare(OURS, earlier.name, at_most=earlier.mark(0.6))
        table.remarks += config_changes(work, earlier)
    yield table


def peer_learning(options) -> Iterator[Table]:
    """Stable-Baselines3 on Pong: to +18 with atari.yaml's settings, and to 60k steps with its standard ones."""
    cases = {
        f"standard settings, to {STANDARD_STEPS:,} steps": (_ZOO, _to_standard_steps),
        f"atari.yaml's settings, to +{PONG_SCORE}": (RECIPE, _to_pong_score),
    }
    contenders = dict.fromkeys(cases, Missing("Add --install-peers."))
    if python := SB3.python(options.peers):
        for name, (work, finish) in cases.items():
            job = work.job | {"device": options.device}
            settings = best_settings(SB3, options.peers, job)
            contenders[name] = Contender(partial(_peer_run, python, job | settings, finish), describe(settings))
    yield interleave(f"{SB3.name} on Pong", _seeded(contenders), options.rounds, _UNIT)


def _seeded(contenders: dict[str, Contender | Missing]) -> dict[str, Contender | Missing]:
    """Give each contender's `measure` its argument: seed 0 in the first round, seed 1 in the second, and so on."""

    def with_seeds(contender: Contender) -> Contender:
        seeds = itertools.count()
        return contender._replace(measure=lambda: contender.measure(next(seeds)))

    return {name: with_seeds(each) if isinstance(each, Contender) else each for name, each in contenders.items()}


def _warm_run(work: Work, score: float, version: Version, seed: int) -> Sample:
    warm_caches(version)
    return time_to_score(work.but({"run.seed": seed}), score, version)


def _cold_run(work: Work, seed: int) -> Sample:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        return time_to_score(work.but({"run.seed": seed}), CARTPOLE_SCORE, TODAY, {"NUMBA_CACHE_DIR": empty})


def _peer_run(python, job: dict, finish: Callable[[Run], Sample], seed: int) -> Sample:
    with running(python, SB3.script, job | {"seed": seed}) as run:
        return finish(run)


def _to_pong_score(run: Run) -> Sample:
    """Return the time, which is infinite if the config's steps run out first."""
    rules = load_config(RECIPE.config).run

    def has_reached(report: dict) -> bool:
        return report["episodes"] >= rules.return_window and report["return_mean"] >= PONG_SCORE

    run.wait_for(lambda reports: any(map(has_reached, reports)) or reports[-1]["steps"] >= rules.steps)
    first = next(filter(has_reached, run.reports), None)
    last = first or run.reports[-1]
    seconds, steps = last["clock"] - run.began, last["steps"]
    return Sample(seconds if first else math.inf, details={"steps": steps, "steps_a_second": steps / seconds})


def _to_standard_steps(run: Run) -> Sample:
    run.wait_for(lambda reports: reports[-1]["steps"] >= STANDARD_STEPS)
    first = next(report for report in run.reports if report["steps"] >= STANDARD_STEPS)
    return Sample((first["clock"] - run.began) * STANDARD_STEPS / first["steps"])
