"""Reading one metric from a run's logs, and averaging it over seeds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.comparison.estimates import Floats, mean_with_margin
from simmaster.rundir.logs import evaluation_scores, read_log

_MOST_POINTS = 500


class Series(NamedTuple):
    """One run's values of a metric, wherever it logged a number."""

    steps: Floats
    seconds: Floats
    values: Floats


class Curve(NamedTuple):
    """A metric's mean over several runs, its 95 % interval and its range. A point counts the runs that reached it."""

    x: Floats
    runs: NDArray[np.int64]
    mean: Floats
    least: Floats
    most: Floats
    low: Floats
    high: Floats


def read_series(run: Path, metric: str) -> Series:
    """Read a metric. An evaluation's score stands at the steps of the weights that it played."""
    metric = "eval/return_mean" if metric == "eval_return_mean" else metric
    lines = [(line["steps"], line.get("seconds", 0), line.get(metric)) for line in _log(run, "metrics")]
    scores = [(line["steps"], evaluation_scores(line).get(metric)) for line in _log(run, "eval")]
    if any(score is not None for _, score in scores):
        clock = np.array([(0, 0), *(line[:2] for line in lines)], float).T
        lines = [(steps, np.interp(steps, *clock), score) for steps, score in scores]
    return Series(*np.array([line for line in lines if isinstance(line[2], int | float)], float).reshape(-1, 3).T)


def metrics_in(run: Path) -> set[str]:
    """Return the names of the metrics that a run has logged, even as null."""
    lines = [*_log(run, "metrics"), *map(evaluation_scores, _log(run, "eval"))]
    return {name for line in lines for name, value in line.items() if isinstance(value, int | float | None)}


def merge(runs: Sequence[Series], axis: str) -> Curve:
    """Interpolate runs along `axis`, "steps" or "seconds". The curve begins once all have a value, or one has ended."""
    places = [getattr(run, axis) for run in runs]
    x = np.unique(np.concatenate(places))
    x = x[x >= min(max(each[0] for each in places), min(each[-1] for each in places))]
    x = x[np.linspace(0, len(x) - 1, min(len(x), _MOST_POINTS)).round().astype(int)]
    values = np.array([np.interp(x, at, run.values, np.nan, np.nan) for at, run in zip(places, runs, strict=True)])
    mean, margin = mean_with_margin(values)
    extremes = np.nanmin(values, 0), np.nanmax(values, 0)
    return Curve(x, np.isfinite(values).sum(0), mean, *extremes, mean - margin, mean + margin)


def _log(run: Path, name: str) -> Iterator[dict[str, Any]]:
    if (path := run / f"{name}.jsonl").exists():
        yield from read_log(path)
