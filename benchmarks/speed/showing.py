"""Summarised tables as text and as a chart."""

import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from speed.tables import LIMIT, OURS

_WIDTH = 120
# Each term: a pattern that finds it on the screen, and its meaning.
_TERMS = {
    "step": (r"\bsteps?\b", "One action in one environment."),
    "epoch": (r"\bepochs?\b", "One pass of the learner over a batch of steps. More epochs make a step cost more."),
    "equal work": (
        "equal work",
        "Every contender has the same environments, network, batch, minibatch and epochs, in 32-bit floats. "
        "Start-up and compilation are not timed.",
    ),
    "median (range)": (
        r"\(\S+ to \S+\)",
        "The middle one of several measurements, with the lowest and the highest. The contenders take turns.",
    ),
    "÷": ("÷", "One median divided by another. Of steps a second, 2 is twice as fast; of seconds, 0.5 is."),
    "mark": (r"\bmark\b", "The figure that simmaster aims for. Where there are peers, it is against the fastest."),
    "limit": (
        rf"\b{LIMIT}\b",
        "The speed if every core did nothing but step the bare environment and do the network's matrix products. "
        "Beside it is the time that each takes for one step on one core. On Atari simmaster can pass it, by skipping "
        "the repeated parts of a screen.",
    ),
    "allowed": (r"\ballowed\b", "The speed if every environment, or for one that computes every core, never idled."),
    "commit": (r"\bcommit \w", "An earlier version of simmaster, from git. --earlier chooses it."),
    "cold cache": ("cold cache", "As in the first run after installing, when the kernels are not compiled yet."),
    "busy cores": ("busy cores", "The CPU time of all of a contender's processes, divided by the time that passed."),
    "MiB": ("MiB", "Mebibytes of RAM (1,024 are a GiB), at the highest, over all of a contender's processes."),
    "µs": ("µs", "Microseconds, or millionths of a second."),
    "ms": (r"\bms\b", "Milliseconds, or thousandths of a second."),
    "GFLOP/s": ("GFLOP/s", "Billions of multiplications and additions a second, in a matrix product on one core."),
    "name=value": (r"(?m)^  .*\w=\w", "The settings that a contender ran with. A peer has those that won a trial."),
}


class Glossary:
    """Explains each term once, under the first table that uses it."""

    def __init__(self) -> None:
        self._unexplained = dict(_TERMS)

    def explain(self, text: str) -> list[str]:
        """Return lines that explain the terms which are new in this text."""
        new = [term for term, (pattern, _) in self._unexplained.items() if re.search(pattern, text)]
        return [_wrap(self._unexplained.pop(term)[1], f"    {term + ':':<16}") for term in new]


def as_text(table: dict) -> str:
    rows = table["contenders"]
    is_repeated = any(len(row["values"]) > 1 for row in rows.values())
    lines = [f"{table['title']}: {table['unit']}{', median (range)' if is_repeated else ''}"]
    name_width, spread_width = max(map(len, rows)), max(len(spread(row)) for row in rows.values())
    for name, row in rows.items():
        figure = number(row["median"]) if row["values"] else "missing"
        lines.append(_wrap(_extras(row), f"  {name:<{name_width}}  {figure:>9} {spread(row):<{spread_width}}  "))
    lines += [f"  {ratio['name']}: {judged(ratio)}" for ratio in table["ratios"]]
    return "\n".join([*lines, *(_wrap(remark, "  ") for remark in table["remarks"])])


def marks_as_text(tables: Sequence[dict]) -> str:
    """Return a closing list of every ratio that has a mark."""
    judged_ratios = [(table, ratio) for table in tables for ratio in table["ratios"] if ratio["is_met"] is not None]
    lines = [f"  {table['title']}, {ratio['name']}: {judged(ratio)}" for table, ratio in judged_ratios]
    met = sum(ratio["is_met"] for _, ratio in judged_ratios)
    return "\n".join([f"{met} of {len(lines)} marks are met:", *lines]) if lines else ""


def number(value: float | None) -> str:
    """Format a figure to about three digits. None is a time that never came."""
    if value is None:
        return "never"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(row: dict) -> str:
    """Return a contender's range in brackets, or nothing if it was measured once."""
    values = sorted(row["values"], key=lambda value: math.inf if value is None else value)
    return f"({number(values[0])} to {number(values[-1])})" if len(values) > 1 else ""


def ratio_value(ratio: dict) -> str:
    if (value := ratio["value"]) is None:
        return "not measured" if ratio["is_met"] is None else "never"
    return f"{value:+,.0f} MiB" if "−" in ratio["name"] else f"{value:.2f}"


def mark(ratio: dict) -> str:
    return f"at least {ratio['at_least']:g}" if ratio["at_most"] is None else f"at most {ratio['at_most']:g}"


def judged(ratio: dict) -> str:
    if ratio["is_met"] is None:
        return ratio_value(ratio)
    return f"{ratio_value(ratio)}, which {'meets' if ratio['is_met'] else 'MISSES'} the mark of {mark(ratio)}"


def write_chart(tables: Sequence[dict], path: Path) -> None:
    """Draw a bar for each median, with a line across its range."""
    from matplotlib.figure import Figure

    columns = min(2, len(tables))
    counts = [len(table["contenders"]) for table in tables]
    bars = [max(counts[first : first + columns]) for first in range(0, len(tables), columns)]  # For each row of panels.
    figure = Figure(figsize=(6.2 * columns, 0.7 * len(bars) + 0.32 * sum(bars)), layout="constrained")
    panels = figure.add_gridspec(len(bars), columns, height_ratios=bars)
    for index, table in enumerate(tables):
        axes, names = figure.add_subplot(panels[index]), list(table["contenders"])
        for place, (name, row) in enumerate(table["contenders"].items()):
            if row["median"] is None:
                axes.text(0, place, " never" if row["values"] else " missing", va="center", color="grey")
                continue
            values = [value for value in row["values"] if value is not None]
            axes.barh(place, row["median"], 0.7, color=_colour(name))
            axes.hlines(place, min(values), max(values), color="black", linewidth=1)
            axes.text(max(values), place, f"  {number(row['median'])}", va="center")
        axes.set_yticks(range(len(names)), names)
        axes.set(xticks=[], xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(bars[index // columns] - 0.5, -0.5))
        axes.set_title(f"{table['title']}\n{table['unit']}", loc="left", fontsize=10, parse_math=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_bounds(-0.5, len(names) - 0.5)
    figure.savefig(path, dpi=100)


def _colour(name: str) -> str:
    if name.startswith(OURS):
        return "#2563eb"
    if name.startswith("commit "):
        return "#93c5fd"
    return "#d4d4d8" if name == LIMIT else "#94a3b8"


def _extras(row: dict) -> str:
    if not row["values"]:
        return row["settings"]
    extras = [f"{key.replace('_', ' ')} {number(value)}" for key, value in row["details"].items()]
    if row["peak_mib"]:
        extras.append(f"peak {row['peak_mib']:,.0f} MiB")
    if row["latency_ms"]:
        extras.append("half of the actions within {median:.1f} ms, 99 % within {p99:.0f}".format(**row["latency_ms"]))
    return "; ".join(filter(None, [", ".join(extras), row["settings"]]))


def _wrap(text: str, head: str) -> str:
    """Put text after a heading, with further lines indented to match."""
    return textwrap.fill(text, _WIDTH, initial_indent=head, subsequent_indent=" " * len(head)) or head.rstrip()
