"""Learning curves over several seeds, as a picture or a table."""

import csv
import io
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.report.text import printable, rounded

Floats = NDArray[np.float64]
_MOST_POINTS = 500
_COLOURS = 10
_LEGEND_WIDTH = 80


class Curve(NamedTuple):
    """The mean and range of `return_mean` over several runs. Each step counts only the runs that reached it."""

    label: str
    steps: Floats
    runs: NDArray[np.int64]
    mean: Floats
    low: Floats
    high: Floats


def merge(label: str, runs: Sequence[Floats]) -> Curve:
    """Interpolate runs, each an array of (steps, return_mean) rows, and return their mean and range."""
    steps = np.unique(np.concatenate([run[:, 0] for run in runs]))
    steps = steps[steps >= min(max(run[0, 0] for run in runs), min(run[-1, 0] for run in runs))]
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MOST_POINTS)).round().astype(int)]
    values = np.array([np.interp(steps, run[:, 0], run[:, 1], left=np.nan, right=np.nan) for run in runs])
    mean, low, high = np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)
    return Curve(label, steps, np.isfinite(values).sum(0), mean, low, high)


def as_csv(curves: Sequence[Curve]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["group", "steps", "runs", "return_mean", "return_min", "return_max"])
    for label, steps, *columns in curves:
        label = f"'{label}" if label.startswith(tuple("=+-@\t\r")) else label  # Or a spreadsheet would evaluate it.
        writer.writerows([label, *row] for row in zip(steps.astype(int), *columns, strict=True))
    return text.getvalue().encode(errors="replace")


def as_picture(curves: Sequence[Curve], title: str, kind: str) -> bytes:
    """Return a plot of the curves as `kind` "png" or "svg". A curve is dotted where some of its runs have ended."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6 + 0.2 * len(curves)), dpi=150, layout="constrained")
    axes, lines = figure.add_subplot(), []
    for index, curve in enumerate(curves):
        colour, whole = f"C{index % _COLOURS}", curve.runs == curve.runs.max()
        style: dict[str, Any] = {"color": colour, "marker": "o" if len(curve.steps) == 1 else ""}
        lines += axes.plot(curve.steps[whole], curve.mean[whole], "-" if index < _COLOURS else "--", **style)
        if not whole.all():
            axes.plot(curve.steps, curve.mean, ":", color=colour)
        axes.fill_between(curve.steps, curve.low, curve.high, color=colour, alpha=0.18, linewidth=0)
    axes.set(xlabel="steps", ylabel="mean return", xlim=(0, None))
    axes.set_title(printable(title), loc="left", parse_math=False)
    axes.xaxis.set_major_formatter(lambda steps, _: rounded(steps))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    legend = figure.legend(lines, ["run"] * len(lines), loc="outside lower center", frameon=False)
    for text, curve in zip(legend.get_texts(), curves, strict=True):  # Set afterwards, so that no label is special.
        seeds = f" (mean and range of {curve.runs.max()} seeds)" if curve.runs.max() > 1 else ""
        text.set(text=textwrap.fill(printable(curve.label) + seeds, _LEGEND_WIDTH), parse_math=False)
    figure.savefig(file := io.BytesIO(), format=kind)
    return file.getvalue()
