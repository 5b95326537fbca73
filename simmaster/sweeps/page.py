"""A sweep's `report.html`: its comparisons, its runs, and a search's trials or a population's lineage."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator

from simmaster.comparison.figure import in_words, label_axes, line_style, panels
from simmaster.comparison.groups import find_groups
from simmaster.comparison.page import comparison_html, figure_html, table_html
from simmaster.comparison.results import Comparison, NothingToCompare, measure
from simmaster.comparison.tables import TextTable
from simmaster.files import write_output
from simmaster.report.lines import SUCCESSES
from simmaster.report.page import as_page, as_text
from simmaster.report.text import duration, number, printable, setting
from simmaster.rundir.logs import last_record
from simmaster.rundir.sweep_file import SweepRecord, SweepRun
from simmaster.sweeps.display import count_statuses
from simmaster.sweeps.grid import describe

_SCORES = ("return_mean", *SUCCESSES)
_NARROW = 30  # Within this ratio, a log scale has ticks between the powers of ten too.
_TRIAL_STATUSES = ("finished", "pruned")


def compare_by_scores(folder: Path, record: SweepRecord) -> list[Comparison]:
    """Compare a sweep's runs by its own metric, and by each return and success rate that any of them has logged."""
    if all(run.is_trial for run in record.runs):
        return []
    comparisons, groups = [], find_groups([folder])
    for metric in dict.fromkeys(filter(None, [record.metric, *_SCORES, *(f"eval/{each}" for each in _SCORES)])):
        try:
            comparisons.append(measure(groups, metric))
        except NothingToCompare as error:
            if metric == record.metric and any(run.status == "finished" for run in record.runs):
                logging.getLogger("simmaster").warning("The sweep is scored by %s, but %s", metric, error)
    return comparisons


def write_page(folder: Path, record: SweepRecord, comparisons: list[Comparison]) -> None:
    parts = [f"<p>{as_text(folder)}: {count_statuses(record)}</p>"]
    if record.kind == "search":
        parts.append("<p>The best trial's own score flatters it, so it is compared with the start on fresh seeds.</p>")
    parts += map(comparison_html, comparisons[:1])
    if any(run.is_trial and run.score is not None for run in record.runs):
        parts += ["<h2>Trials</h2>", figure_html(_draw_trials(record), "Each trial's score against each setting")]
    if record.generations:
        parts += ["<h2>Lineage</h2>", figure_html(_draw_lineage(record), "Each member's score and settings")]
        parts += [table_html(_schedule(record))] if record.best else []
    header = ["Run", "Status", "Settings", "Steps", "Time", record.metric or "return_mean"]
    table = TextTable("Each name leads to that run's own page", header, [_row(folder, run) for run in record.runs])
    pages = [
        f"{quote(run.name)}/report.html" if (folder / run.name / "report.html").exists() else None
        for run in record.runs
    ]
    parts += ["<h2>Runs</h2>", table_html(table, pages)]
    parts += [f'<pre class="error">{as_text(run.name)}: {as_text(run.error)}</pre>' for run in record.runs if run.error]
    parts += map(comparison_html, comparisons[1:])
    write_output(folder / "report.html", as_page(f"Sweep {folder.name}", "\n".join(parts)).encode())


def ancestry(record: SweepRecord, member: str) -> Iterator[tuple[int, str]]:
    """Yield each generation's index, the last first, with the member that trained this one's final weights in it."""
    for index in reversed(range(len(record.generations))):
        member = record.generations[index][member].donor or member
        yield index, member


def _row(folder: Path, run: SweepRun) -> list[str]:
    cells = [run.name, run.status, describe(run.settings) or "as in the config"]
    if (last := last_record(folder / run.name / "metrics.jsonl")) is None:
        return [*cells, "", "", ""]
    return [*cells, f"{last['steps']:,}", duration(last["seconds"]), number(run.score)]


def _schedule(record: SweepRecord) -> TextTable:
    ranges, rows = record.definition["ranges"], []
    for index, name in sorted(ancestry(record, str(record.best))):
        steps, score, settings = (
            getattr(record.generations[index][name], key) for key in ("steps", "score", "settings")
        )
        rows.append([f"{steps:,}", name, *(setting(settings[key]) for key in ranges), number(score)])
    header = ["Until step", "Trained as", *ranges, str(record.metric)]
    return TextTable(f"The schedule behind the best member, {record.best}", header, rows)


def _draw_trials(record: SweepRecord) -> bytes:
    ranges = record.definition["ranges"]
    with panels(len(ranges), ["finished", "pruned, with its last score"], "svg", file := io.BytesIO()) as every_axes:
        for axes, (key, allowed) in zip(every_axes, ranges.items(), strict=True):
            for index, status in enumerate(_TRIAL_STATUSES):
                trials = [run for run in record.runs if run.is_trial and run.status == status and run.score is not None]
                places = [_place(run.settings[key], allowed) for run in trials]
                axes.scatter(places, [run.score or 0 for run in trials], 14, line_style(index)["color"])
            _fit_axis(axes.xaxis, allowed)
            axes.set(xlabel=printable(key), ylabel=in_words(str(record.metric)))
    return file.getvalue()


def _draw_lineage(record: SweepRecord) -> bytes:
    """Draw each member's scores and settings as SVG. An arrow leads from a member to the one that it copies."""
    ranges, names = record.definition["ranges"], [run.name for run in record.runs]
    with panels(1 + len(ranges), names, "svg", file := io.BytesIO()) as (scores, *others):
        for index, name in enumerate(names):
            _draw_member(record, name, scores, dict(zip(ranges, others, strict=True)), line_style(index))
        label_axes(scores, "Scores, with an arrow for each copy", "steps", str(record.metric))
        for axes, (key, allowed) in zip(others, ranges.items(), strict=True):
            _fit_axis(axes.yaxis, allowed)
            label_axes(axes, "Schedule", "steps", key)
    return file.getvalue()


def _draw_member(
    record: SweepRecord, name: str, scores: Axes, schedules: dict[str, Axes], style: dict[str, Any]
) -> None:
    own = [generation[name] for generation in record.generations]
    for earlier, now in zip([None, *record.generations], own, strict=False):
        points = [now] if earlier is None else [earlier[earlier[name].donor or name], now]
        scores.plot([each.steps for each in points], [each.score for each in points], marker=".", **style)  # type: ignore[arg-type]
    for generation, mine in zip(record.generations, own, strict=True):
        if mine.donor and mine.score is not None:
            arrow, donor = {"arrowstyle": "->", "color": style["color"], "linestyle": ":"}, generation[mine.donor]
            scores.annotate("", (donor.steps, donor.score or 0), (mine.steps, mine.score), arrowprops=arrow)
    for key, axes in schedules.items():
        values = [_place(each.settings[key], record.definition["ranges"][key]) for each in own]
        axes.step([0, *(each.steps for each in own)], [values[0], *values], **style)


def _place(value: Any, allowed: dict[str, Any]) -> Any:
    return allowed["choices"].index(value) if allowed["choices"] else value


def _fit_axis(axis: Axis, allowed: dict[str, Any]) -> None:
    """Give an axis a range's choices as its ticks, or its scale."""
    if choices := allowed["choices"]:
        axis.set_ticks(range(len(choices)), [printable(setting(each)) for each in choices])
    elif allowed["log"]:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if allowed["high"] <= _NARROW * allowed["low"] else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
