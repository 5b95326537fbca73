"""A comparison as tables of text, for a terminal, Markdown, a page or a spreadsheet."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from simmaster.comparison.estimates import Estimate
from simmaster.comparison.results import Comparison
from simmaster.report.text import number, printable

_INTERVAL = "95 % interval"
_LATEX_NAMES = {"\\": "backslash", "^": "asciicircum", "~": "asciitilde", "<": "less", ">": "greater", "|": "bar"}
_LATEX = str.maketrans({c: f"\\{c}" for c in "#$%&_{}"} | {c: f"\\text{name}{{}}" for c, name in _LATEX_NAMES.items()})


class TextTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def tables_of(comparison: Comparison) -> list[TextTable]:
    """Return the table of final values, and those of any estimates across tasks and between variants."""
    finals = [
        [name, _share(len(values), planned), *_cells(mean), " to ".join(f"{end:,}" for end in sorted({*(steps or ())}))]
        for name, _, _, values, planned, steps, mean, _ in comparison.groups
    ]
    means = [[each.variant, str(each.runs), *_cells(each.estimate)] for each in comparison.interquartile_means]
    chances = [[a, str(b), str(runs), *_cells(estimate)] for a, b, runs, estimate in comparison.improvements]
    scale = ", each scaled from its lowest run (0) to its highest (1)" if comparison.is_rescaled else ""
    tables = [
        TextTable(f"Final {comparison.metric}", ["Group", "Seeds", "Mean", _INTERVAL, "Steps"], finals),
        TextTable(
            f"Interquartile mean over {len(comparison.tasks)} tasks{scale}",
            ["Variant", "Runs", "IQM", _INTERVAL],
            means,
        ),
        TextTable(
            "Probability of improvement: that a run of A scores above a run of B",
            ["A", "B", "Runs", "Probability", _INTERVAL],
            chances,
        ),
    ]
    return [table for table in tables if table.rows]


def as_plain_text(tables: Iterable[TextTable], notes: Sequence[str]) -> str:
    blocks = []
    for title, header, rows in tables:
        cells = [[_one_line(cell) for cell in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        blocks.append("\n  ".join([title, *("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]))
    return "\n\n".join([*blocks, "\n".join(notes)]).rstrip()


def as_markdown(tables: Iterable[TextTable], notes: Sequence[str]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(_escaped, cells))} |\n"

    blocks = [
        f"**{_escaped(title)}**\n\n{line(header)}{'|---' * len(header)}|\n{''.join(map(line, rows))}"
        for title, header, rows in tables
    ]
    return "\n".join([*blocks, "".join(f"- {_escaped(note)}\n" for note in notes)]).rstrip() + "\n"


def as_latex(tables: Iterable[TextTable], notes: Sequence[str]) -> str:
    """Return a `table` for each, in the style of the booktabs package, and the notes as comments."""

    def line(cells: Iterable[str]) -> str:
        return (
            f"{{}}{' & '.join(map(_escaped_for_latex, cells))} \\\\\n"  # The braces keep `[` from the last line's end.
        )

    blocks = [
        f"\\begin{{table}}\n\\centering\n\\caption{{{_escaped_for_latex(title)}}}\n"
        f"\\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}\n\\toprule\n{line(header)}\\midrule\n"
        f"{''.join(map(line, rows))}\\bottomrule\n\\end{{tabular}}\n\\end{{table}}\n"
        for title, header, rows in tables
    ]
    return "\n".join([*blocks, "".join(f"% {_one_line(note)}\n" for note in notes)]).rstrip() + "\n"


def finals_as_csv(comparison: Comparison) -> str:
    """Return a row for each estimate: the groups' means, the interquartile means and the chances of improvement."""
    rows: list[Sequence[object]] = [["estimate", "task", "variant", "over", "runs", "planned", "value", "low", "high"]]
    rows += [["mean", g.task, g.variant, None, len(g.values), g.planned, *g.mean] for g in comparison.groups]
    for name, estimates in (("iqm", comparison.interquartile_means), ("improvement", comparison.improvements)):
        rows += [[name, None, variant, other, runs, None, *found] for variant, other, runs, found in estimates]
    return _as_csv(rows)


def curves_as_csv(comparison: Comparison) -> str:
    def rows() -> Iterator[Sequence[object]]:
        stem = comparison.metric.partition(" of ")[0].removesuffix("_mean")
        yield ["group", comparison.axis, "runs", *(f"{stem}_{part}" for part in ("mean", "min", "max", "low", "high"))]
        for group in comparison.groups:
            for x, *numbers in zip(*(column.tolist() for column in group.curve or ()), strict=True):
                place = int(x) if comparison.axis == "steps" else x
                yield [group.name, place, *(None if math.isnan(each) else each for each in numbers)]

    return _as_csv(rows())


def _share(counted: int, planned: int) -> str:
    return str(counted) if counted == planned else f"{counted} of {planned}"


def _cells(estimate: Estimate) -> list[str]:
    """Format a value and its interval, all to the decimals that show the largest well."""
    largest = max((abs(each) for each in estimate if each), default=1)
    decimals = max(0, (3 if largest >= 1 else 2) - math.floor(math.log10(largest)))
    is_plain = 1e-4 <= largest < 1e9
    value, low, high = (
        f"{each:z,.{decimals}f}" if is_plain and each is not None else number(each) for each in estimate
    )
    return [value, "-" if estimate.low is None else f"{low} to {high}"]


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _escaped(text: str) -> str:
    """Escape whatever Markdown could read as markup. An underscore within a word is safe."""
    return re.sub(r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))


def _escaped_for_latex(text: str) -> str:
    return _one_line(text).translate(_LATEX)


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    def as_text(cell: object) -> object:  # Or a spreadsheet would evaluate it.
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    csv.writer(text := io.StringIO()).writerows(map(as_text, row) for row in rows)
    return text.getvalue()
