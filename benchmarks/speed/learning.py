"""Wall time to a score."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from simmaster.config.loading import load_config

from speed import ours
from speed.peers import SB3, best_settings, describe
from speed.tables import OURS, Ratio, Sample, Table, note
from speed.watching import Run, running
from speed.work import PONG, RECIPE

TARGET, STANDARD_STEPS = 18, 60_000
_STANDARD, _SAME_RECIPE = f"{SB3.name}, only its first 60k steps", f"{SB3.name}, same recipe"
_ZOO = PONG.but({"env.count": 8, "algorithm.segment_steps": 128})  # The Atari settings of its own RL Zoo.


def learning(options) -> Iterator[Table]:
    """atari.yaml to +18 on Pong, beside Stable-Baselines3 with that recipe and with its standard one."""
    samples = {OURS: [], _STANDARD: [], _SAME_RECIPE: []}
    table = Table(f"Time to +{TARGET} on Pong, start-up included", "seconds", samples)
    recipe = RECIPE.but({"run.device": options.device, "run.precision": "fp32"})

    def time_peer(name: str, job: dict, measure: Callable[[AbstractContextManager[Run]], Sample], seed: int) -> None:
        if (python := SB3.python(options.peers)) and not options.quick and seed < options.peer_seeds:
            table.settings[name] = describe(settings := best_settings(SB3, options.peers, job, options.seconds / 2))
            samples[name].append(measure(running(python, SB3.script, job | settings | {"seed": seed})))

    for seed in range(options.rounds):
        samples[OURS].append(_to_target(ours.training(recipe.config, recipe.overrides | {"run.seed": seed})))
        time_peer(_STANDARD, _ZOO.job | {"device": options.device}, _to_standard_steps, seed)
        time_peer(_SAME_RECIPE, recipe.job, _to_target, seed)
        note(f"Seed {seed}: " + ", ".join(f"{name} {s.value:.0f} s" for name in samples for s in samples[name][seed:]))
    table.compare(OURS, _STANDARD, at_most=1)
    if samples[_SAME_RECIPE]:  # The steps to a score are mostly a seed's luck, and their rate is not.
        table.ratios.append(
            Ratio("its rate ÷ the peer's, same recipe", _rate(table, OURS) / _rate(table, _SAME_RECIPE))
        )
    yield table


def _to_target(started: AbstractContextManager[Run]) -> Sample:
    """Infinite if the recipe's steps run out first."""
    rules = load_config(RECIPE.config).run

    def has_reached(report: dict) -> bool:
        return report["episodes"] >= rules.return_window and (report["return_mean"] or 0) >= TARGET

    with started as run:
        run.wait_for(lambda reports: any(map(has_reached, reports)) or reports[-1]["steps"] >= rules.steps)
    first = next(filter(has_reached, run.reports), None)
    last = first or run.reports[-1]
    seconds, steps = last["clock"] - run.began, last["steps"]
    details = {"steps": steps, "steps_a_second": steps / seconds}
    return Sample(seconds if first else math.inf, run.peak_mib, details=details)


def _rate(table: Table, name: str) -> float:
    return table.median(name, "steps_a_second")


def _to_standard_steps(started: AbstractContextManager[Run]) -> Sample:
    with started as run:
        run.wait_for(lambda reports: reports[-1]["steps"] >= STANDARD_STEPS)
    first = next(report for report in run.reports if report["steps"] >= STANDARD_STEPS)
    return Sample((first["clock"] - run.began) * STANDARD_STEPS / first["steps"], run.peak_mib)
