"""Drawing a comparison for a paper: a panel of learning curves for each task, and the interquartile means."""

import io
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from simmaster.comparison.results import Comparison, GroupResult
from simmaster.report.lines import SUCCESSES
from simmaster.report.text import counted, printable, rounded

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")  # Okabe and Ito's.
_DASHES = ("-", "--", "-.")
_STYLE = {"font.size": 9, "pdf.fonttype": 42, "text.parse_math": False, "axes.titlelocation": "left"}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25}
_STYLE |= {"axes.titlesize": 10, "svg.hashsalt": "simmaster", "figure.constrained_layout.wspace": 0.06}
_COLUMNS, _LEGEND_WIDTH, _TITLE_WIDTH = 3, 80, 40


def draw(comparison: Comparison, kind: str) -> bytes:
    """Return the figure as `kind` "png", "svg" or "pdf". A curve is dotted where some of its runs have ended."""
    tasks, groups = comparison.tasks, comparison.groups
    variants = list(dict.fromkeys(group.variant for group in groups))
    seeds = {name: _seeds([each for each in groups if each.variant == name]) for name in variants}
    heading = seeds[variants[0]] if len({*seeds.values()}) == 1 else None
    labels = variants if heading else [f"{name} ({seeds[name]})" for name in variants]
    count, file = len(tasks) + bool(comparison.interquartile_means), io.BytesIO()
    with panels(count, labels, kind, file, heading) as every_axes:
        for task, axes in zip(tasks, every_axes, strict=False):
            for group in (each for each in groups if each.task == task):
                _draw_curve(axes, group, line_style(variants.index(group.variant)))
            label_axes(axes, task, comparison.axis, comparison.metric)
        if comparison.interquartile_means:
            _draw_interquartile_means(every_axes[-1], comparison, variants)
    return file.getvalue()


@contextmanager
def panels(
    count: int, labels: Sequence[str], kind: str, file: io.BytesIO, heading: str | None = None
) -> Iterator[list[Axes]]:
    """Yield a new figure's axes, and then save it in `file`.

    The legend has any `heading`, and then each label with its index's `line_style`.
    """
    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows, wrapped = math.ceil(count / columns), [textwrap.fill(printable(label), _LEGEND_WIDTH) for label in labels]
    width = max(5.5, 3.4 * columns)
    across = max(1, min(len(labels), int(width / (0.7 + 0.07 * min(_LEGEND_WIDTH, max(map(len, labels)))))))
    legend_lines = math.ceil(sum(label.count("\n") + 1 for label in wrapped) / across) + bool(heading)
    height = (3.3 if count == 1 else 2.6 * rows) + 0.19 * legend_lines
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((width, height), dpi=200, layout="constrained")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        lines = [Line2D([], [], **line_style(index)) for index in range(len(labels))]
        legend = figure.legend(lines, ["-"] * len(lines), loc="outside lower center", ncols=across, frameon=False)
        legend.set_title(heading or "")
        for text, label in zip(legend.get_texts(), wrapped, strict=True):  # Afterwards, so that no label is special.
            text.set_text(label)
        figure.savefig(file, format=kind)


def line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def in_words(metric: str) -> str:
    """Name a metric for an axis, as "success rate in evaluation" for `eval/info/success`."""
    name, of, policy = printable(metric).removeprefix("eval/").partition(" of ")
    name = "success rate" if name in SUCCESSES else name.replace("return_mean", "mean return")
    return f"{name}{of}{policy}{' in evaluation' if metric.startswith('eval/') else ''}"


def label_axes(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(
        title=textwrap.fill(printable(title), _TITLE_WIDTH),
        xlabel=x,
        ylabel=in_words(y),
        xlim=(0, None),
    )
    axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter(lambda value, _: rounded(value))


def _seeds(groups: Sequence[GroupResult]) -> str:
    fewest, most = (extreme(len(group.values) for group in groups) for extreme in (min, max))
    count = counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    return f"{count}, 95 % interval" if most > 1 else count


def _draw_curve(axes: Axes, group: GroupResult, style: dict[str, Any]) -> None:
    if (curve := group.curve) is None:
        return
    whole = curve.runs == curve.runs.max()
    axes.plot(curve.x[whole], curve.mean[whole], marker="o" if whole.sum() == 1 else "", **style)
    rest = slice(np.flatnonzero(whole)[-1], None)
    axes.plot(curve.x[rest], curve.mean[rest], ":", color=style["color"])
    # The interval of the few runs that go on longest is often huge, and would flatten all the rest.
    axes.fill_between(curve.x, curve.low, curve.high, whole, color=style["color"], alpha=0.18, linewidth=0)
    if whole.sum() == 1:
        axes.vlines(curve.x[whole], curve.low[whole], curve.high[whole], style["color"])


def _draw_interquartile_means(axes: Axes, comparison: Comparison, variants: list[str]) -> None:
    for row, (variant, _, _, estimate) in enumerate(comparison.interquartile_means):
        value, low, high = np.array(estimate, float)
        colour = line_style(variants.index(variant))["color"]
        axes.plot([low, high], [row, row], color=colour, linewidth=8, alpha=0.3, solid_capstyle="butt")
        axes.plot([value], [row], "o", color=colour)
    unit = "each task scaled from 0 to 1" if comparison.is_rescaled else in_words(comparison.metric)
    axes.set(title="Interquartile mean", xlabel=unit, yticks=[], ylim=(len(comparison.interquartile_means), -1))
    axes.spines["left"].set_visible(False)
