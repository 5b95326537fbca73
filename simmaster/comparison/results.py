"""`Comparison`: one metric's curves and final values for groups of runs, and the estimates across their tasks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from simmaster.comparison.curves import Curve, Series, merge, metrics_in, read_series
from simmaster.comparison.estimates import Estimate, Floats, interquartile_mean, mean_of, probability_of_improvement
from simmaster.comparison.groups import FoundRun, SeedGroup
from simmaster.config.schema import DEFAULT_POLICY
from simmaster.errors import ConfigError, suggest
from simmaster.files import shortened
from simmaster.report.lines import SUCCESSES
from simmaster.rundir.logs import last_record, read_summary

_SHORT = 0.9  # A run with less than this share of the steps of its group's longest is named.
_LONG_WINDOW = 1 / 3  # Of a run's steps.
_ADDING_EVALUATIONS = "If there are no evaluations, repeat the run's or the sweep's command with eval={}."
_MOST_IN_ALL_PAIRS = 4
_UNFINISHED = {"waiting": "has not begun", "paused": "is paused", "interrupted": "was interrupted"}
_UNFINISHED |= {"pruned": "was pruned", "failed": "failed"}


class NothingToCompare(ConfigError):
    """No run has a value of the metric."""


class GroupResult(NamedTuple):
    """One variant on one task. `values` has the last value of each run that has one, by its folder."""

    name: str
    task: str
    variant: str
    values: dict[Path, float]
    planned: int
    """The number of its runs, with those that have no value."""
    steps: tuple[int, int] | None
    """The fewest and the most steps at which those values stand."""
    mean: Estimate
    curve: Curve | None


class Aggregate(NamedTuple):
    """An estimate over all the tasks: a variant's interquartile mean, or its chance of scoring above the `other`."""

    variant: str
    other: str | None
    runs: int
    estimate: Estimate


@dataclass(frozen=True)
class Comparison:
    metric: str
    axis: str
    groups: list[GroupResult]
    interquartile_means: list[Aggregate]
    is_rescaled: bool
    """Whether each task's values were scaled to span 0 to 1 for those, as they are unless they all lie there."""
    improvements: list[Aggregate]
    notes: list[str]
    """A sentence for each run or variant that is failed, short or left out."""

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(group.task for group in self.groups))

    def as_data(self) -> dict[str, Any]:
        def estimate(name: str, found: Estimate) -> dict[str, Any]:
            return dict(zip((name, "low", "high"), found, strict=True))

        return {
            "metric": self.metric,
            "groups": [
                {"name": each.name, "runs": len(each.values), **estimate("mean", each.mean), "planned": each.planned}
                | {"task": each.task, "variant": each.variant, "values": {str(k): v for k, v in each.values.items()}}
                for each in self.groups
            ],
            "interquartile_means": [
                {"variant": each.variant, "runs": each.runs, **estimate("mean", each.estimate)}
                for each in self.interquartile_means
            ],
            "rescaled": self.is_rescaled,
            "improvements": [
                {
                    "variant": each.variant,
                    "over": each.other,
                    "runs": each.runs,
                    **estimate("probability", each.estimate),
                }
                for each in self.improvements
            ],
            "notes": self.notes,
        }


def measure(groups: Sequence[SeedGroup], metric: str, axis: str = "steps", policy: str | None = None) -> Comparison:
    """Compare the groups by a metric: that of `policy`, which every run must have, or else of each run's first."""
    results, notes, has_tasks = [], list[str](), len({group.task for group in groups}) > 1
    for group in groups:
        every = {run.folder: read_series(run.folder, _metric_of(policy, metric, group, run)) for run in group.runs}
        found = {folder: series for folder, series in every.items() if len(series.values)}
        values = {folder: float(series.values[-1]) for folder, series in found.items()}
        ends = [int(series.steps[-1]) for series in found.values()]
        notes += group.notes
        notes += filter(None, (_note(run, every[run.folder], metric, max(ends, default=0)) for run in group.runs))
        name = f"{group.task}: {group.variant}" if has_tasks else group.variant
        steps, curve = ((min(ends), max(ends)), merge(list(found.values()), axis)) if found else (None, None)
        mean = mean_of(list(values.values()))
        if curve and metric.endswith(SUCCESSES) and curve.least.min() >= 0 and curve.most.max() <= 1:
            mean = Estimate(*(each and min(max(each, 0.0), 1.0) for each in mean))
            curve = curve._replace(low=curve.low.clip(0, 1), high=curve.high.clip(0, 1))
        results.append(GroupResult(name, group.task, group.variant, values, len(every), steps, mean, curve))
    if not any(result.values for result in results):
        raise _nothing_to_show(groups, metric, notes)
    if metric == "return_mean":
        notes += _lag_note(groups)
    scores = dict(_on_every_task(results, notes))
    means, is_rescaled = _interquartile_means(scores) if has_tasks else ([], False)
    shown = metric if policy is None else f"{metric} of {policy}"
    return Comparison(shown, axis, results, means, is_rescaled, _improvements(scores), notes)


def _metric_of(policy: str | None, metric: str, group: SeedGroup, run: FoundRun) -> str:
    if policy is None or (line := last_record(run.folder / "metrics.jsonl")) is None:
        return metric
    several = [key.split("/")[1] for key in line if key.startswith("policies/")]
    # A run with one policy names it only in its config, if at all.
    only = next((key.split(".")[1] for key in group.settings if key.startswith("policies.")), DEFAULT_POLICY)
    if policy not in (several or [only]):
        raise ConfigError(f"{run.folder} has no policy {policy!r}. {suggest(policy, {*several} or [only])}")
    _, prefix, name = metric.replace("eval_return_mean", "eval/return_mean").rpartition("eval/")
    return f"{prefix}policies/{policy}/{name}" if several else metric


def _note(run: FoundRun, series: Series, metric: str, longest: int) -> str | None:
    """Say what a reader must know of a run that did not finish, is short or has no value. Otherwise return None."""
    summary = read_summary(run.folder)
    status, error = (run.entry.status, run.entry.error) if run.entry else (summary.get("status"), summary.get("error"))
    state = None if status == "finished" else _UNFINISHED.get(str(status), "has not ended, or was killed")
    cause = f" Its error: {error.strip().splitlines()[-1]}" if error else ""
    if not len(series.values):
        return f"{shortened(run.folder)} {f'{state} and ' if state else ''}has no {metric}, so it is left out.{cause}"
    if state is None and series.steps[-1] < _SHORT * longest:
        state = f"is short of the {longest:,} steps of another seed"
    return state and f"{shortened(run.folder)} {state}. It counts as it stood at {series.steps[-1]:,.0f} steps.{cause}"


def _lag_note(groups: Sequence[SeedGroup]) -> list[str]:
    """Warn if the episodes behind the last training means go too far back to judge the final policies by."""
    shares = []
    for group in groups:
        episodes = group.settings.get("run.return_window", 0) + group.settings.get("env.count", 0)
        for series in (read_series(run.folder, "episodes") for run in group.runs):
            if len(series.values) and series.values[-1]:
                first = np.interp(series.values[-1] - episodes, [0, *series.values], [0, *series.steps])
                shares.append(1 - first / series.steps[-1])
    if not shares or (share := np.median(shares)) < _LONG_WINDOW:
        return []
    return [
        f"return_mean is a mean over training episodes from about the last {share * 100:.0f} % of a run, so it can be "
        "far behind the final policy. For that policy's score, compare by eval/return_mean. " + _ADDING_EVALUATIONS
    ]


def _nothing_to_show(groups: Sequence[SeedGroup], metric: str, notes: list[str]) -> NothingToCompare:
    logged = {name for group in groups for run in group.runs for name in metrics_in(run.folder)}
    if metric in logged:
        return NothingToCompare(f"no run has a value of {metric} yet, as when no episode has ended.")
    if not logged:
        return NothingToCompare("\n".join(["no run has logged anything.", *notes]))
    if metric.startswith("eval") and not any(name.startswith("eval") for name in logged):
        return NothingToCompare(f"no run has logged {metric!r}. {_ADDING_EVALUATIONS}")
    hint = f"Did you mean 'info/{metric}'?" if f"info/{metric}" in logged else suggest(metric, logged)
    return NothingToCompare(f"no run has logged {metric!r}. {hint}")


def _on_every_task(results: list[GroupResult], notes: list[str]) -> Iterator[tuple[str, list[Floats]]]:
    """Yield each variant that has values on all the tasks, with those. Add a note for any other."""
    tasks = list(dict.fromkeys(each.task for each in results))
    for variant in dict.fromkeys(each.variant for each in results):
        own = {each.task: [*each.values.values()] for each in results if each.variant == variant and each.values}
        if len(own) == len(tasks):
            yield variant, [np.array(own[task]) for task in tasks]
        elif len(tasks) > 1:
            lacking = ", ".join(task for task in tasks if task not in own)
            notes.append(f"{variant} has no value on {lacking}, so it is left out of the estimates over all tasks.")


def _interquartile_means(scores: dict[str, list[Floats]]) -> tuple[list[Aggregate], bool]:
    by_task = [np.concatenate(runs) for runs in zip(*scores.values(), strict=True)]
    is_rescaled = any(((runs < 0) | (runs > 1)).any() for runs in by_task)
    means = []
    for variant, own in scores.items():
        if is_rescaled:
            own = [(runs - every.min()) / (np.ptp(every) or 1) for runs, every in zip(own, by_task, strict=True)]
        means.append(Aggregate(variant, None, sum(map(len, own)), interquartile_mean(own)))
    return means, is_rescaled


def _improvements(scores: dict[str, list[Floats]]) -> list[Aggregate]:
    """Set each variant against every earlier one or, if they are many, against the first. One run each says nothing."""
    pairs = list(itertools.combinations([name for name, own in scores.items() if sum(map(len, own)) > 1], 2))
    if len(scores) > _MOST_IN_ALL_PAIRS:
        pairs = [pair for pair in pairs if pair[0] == pairs[0][0]]
    return [
        Aggregate(b, a, sum(map(len, scores[a] + scores[b])), probability_of_improvement(scores[b], scores[a]))
        for a, b in pairs
    ]
