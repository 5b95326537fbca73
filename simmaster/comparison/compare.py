"""`compare`: the public function that compares runs and sweeps by a metric, and writes figures and tables."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from simmaster.comparison.figure import draw
from simmaster.comparison.groups import find_groups
from simmaster.comparison.page import comparison_html
from simmaster.comparison.results import Comparison, measure
from simmaster.comparison.tables import as_latex, as_markdown, curves_as_csv, tables_of
from simmaster.errors import ConfigError, brief
from simmaster.files import FilePath, check_output, to_json, write_output
from simmaster.report.page import as_page

_Paths = FilePath | Iterable[FilePath]
_SUFFIXES = (".png", ".svg", ".pdf", ".md", ".tex", ".json", ".html", ".csv")


def compare(
    runs: _Paths,
    out: _Paths | None = None,
    *,
    metric: str = "return_mean",
    x: str = "steps",
    policy: str | None = None,
    labels: Sequence[str] = (),
) -> dict[str, Any]:
    """Compare run folders and sweeps by the final values of a logged `metric`, over the runs that differ only in seed.

    The result's `groups` each have a `name`, a number of `runs`, and their `mean` with its 95 % interval from `low`
    to `high`. Its `notes` name every run that failed, is short or is left out. `out` is one file or several: a figure
    of the curves against `x`, "steps" or "seconds" (.png, .svg or .pdf), their numbers (.csv), the tables (.md, .tex
    or .json), or a page with all of it (.html). With several agents the metric is `policy`'s, or the leading one's.
    `labels` rename the variants, in the order of the table.
    """
    return write_comparison(runs, out, metric, x, policy, labels).as_data()


def write_comparison(
    runs: _Paths, out: _Paths | None, metric: str, x: str, policy: str | None, labels: Sequence[str]
) -> Comparison:
    if x not in ("steps", "seconds"):
        raise ConfigError(f"x must be steps or seconds, not {brief(x)}.")
    files = [check_output(file, _SUFFIXES) for file in _listed(out or [])]
    comparison = measure(find_groups(_listed(runs), [labels] if isinstance(labels, str) else labels), metric, x, policy)
    for file in files:
        contents = _render(comparison, file.suffix.lower()[1:])
        write_output(file, contents.encode(errors="replace") if isinstance(contents, str) else contents)
    return comparison


def _listed(paths: _Paths) -> list[FilePath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _render(comparison: Comparison, kind: str) -> str | bytes:
    match kind:
        case "csv":
            return curves_as_csv(comparison)
        case "md":
            return as_markdown(tables_of(comparison), comparison.notes)
        case "tex":
            return as_latex(tables_of(comparison), comparison.notes)
        case "json":
            return to_json(comparison.as_data(), indent=2)
        case "html":
            return as_page("Comparison", comparison_html(comparison))
    return draw(comparison, kind)
