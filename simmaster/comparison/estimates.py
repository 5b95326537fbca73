"""Estimates from a few seeds, each with a 95 % interval. Those over several tasks follow Agarwal et al. 2021."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats = NDArray[np.float64]
ByTask = Sequence[Floats]
"""For each task, the scores of its runs, along the last axis."""
_TAIL, _RESAMPLES = 0.025, 2000


class Estimate(NamedTuple):
    """A value and its interval. What there are too few runs for is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def mean_with_margin(scores: Floats) -> tuple[Floats, Floats]:
    """Return the means over the first axis, passing over NaNs, and the half-widths of their intervals by Student's t.

    A half-width is NaN where there is one score. With so few seeds, a bootstrap's interval would be too narrow.
    """
    runs, mean = np.isfinite(scores).sum(0), np.nanmean(scores, 0)
    freedom = np.where(runs > 1, runs - 1, np.nan)
    standard_error = np.sqrt(np.nansum((scores - mean) ** 2, 0) / freedom / runs)
    return mean, stdtrit(freedom, 1 - _TAIL) * standard_error


def mean_of(scores: Sequence[float]) -> Estimate:
    if not len(scores):
        return Estimate()
    mean, margin = map(float, mean_with_margin(np.array(scores, float)))
    return Estimate(mean) if math.isnan(margin) else Estimate(mean, mean - margin, mean + margin)


def interquartile_mean(scores: ByTask) -> Estimate:
    """Return the mean of all the tasks' runs, less the lowest and the highest quarter."""

    def trimmed(scores: ByTask) -> Floats:
        ordered = np.sort(np.concatenate(scores, -1))
        quarter = ordered.shape[-1] // 4
        return np.asarray(ordered[..., quarter : ordered.shape[-1] - quarter].mean(-1))

    return _bootstrap(trimmed, scores)


def probability_of_improvement(ours: ByTask, theirs: ByTask) -> Estimate:
    """Return the chance that one of `ours` scores above one of `theirs` on a random task. A tie counts as half."""

    def chance(ours: ByTask, theirs: ByTask) -> Floats:
        signs = [np.sign(a[..., None] - b[..., None, :]).mean((-2, -1)) for a, b in zip(ours, theirs, strict=True)]
        return np.asarray((1 + np.mean(signs, 0)) / 2)

    found = _bootstrap(chance, ours, theirs)
    # Where every one of a few runs is above every other, redrawing them would claim certainty.
    return Estimate(found.value) if found.low == found.high else found


def _bootstrap(statistic: Callable[..., Floats], *samples: ByTask) -> Estimate:
    """Return a statistic with its percentile interval, from redrawing the runs within each task. It always repeats."""
    value, rng = float(statistic(*samples)), np.random.default_rng(0)
    if any(len(runs) < 2 for sample in samples for runs in sample):
        return Estimate(value)
    redrawn = ([rng.choice(runs, (_RESAMPLES, len(runs))) for runs in sample] for sample in samples)
    return Estimate(value, *np.quantile(statistic(*redrawn), [_TAIL, 1 - _TAIL]).tolist())
