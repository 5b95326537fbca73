"""Figures and tables as parts of an offline page."""

import base64
from collections.abc import Iterable

from simmaster.comparison.figure import draw
from simmaster.comparison.results import Comparison
from simmaster.comparison.tables import TextTable, tables_of
from simmaster.report.page import as_text


def comparison_html(comparison: Comparison) -> str:
    figure = figure_html(draw(comparison, "svg"), f"{comparison.metric} against {comparison.axis}")
    notes = "".join(f'<p class="error">{as_text(note)}</p>' for note in comparison.notes)
    return f"<h2>{as_text(comparison.metric)}</h2>{figure}{''.join(map(table_html, tables_of(comparison)))}{notes}"


def figure_html(svg: bytes, description: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<figure class="drawn"><img src="{source}" alt="{as_text(description)}"></figure>'


def table_html(table: TextTable, links: Iterable[str | None] = ()) -> str:
    """Return a table, in which the first cell of each row leads to any of `links` that is given for it."""
    targets, rows = iter(links), []
    for row in table.rows:
        first, *rest = map(as_text, row)
        if link := next(targets, None):
            first = f'<a href="{as_text(link)}">{first}</a>'
        rows.append(f"<tr><td>{'</td><td>'.join([first, *rest])}</td></tr>")
    header = f"<tr><th>{'</th><th>'.join(map(as_text, table.header))}</th></tr>"
    caption = f"<figcaption>{as_text(table.title)}</figcaption>"
    return f'<figure class="listed">{caption}<table>{header}{"".join(rows)}</table></figure>'
