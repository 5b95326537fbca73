"""Tables as text, as JSON and as a chart."""

import json
import math
import statistics
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from simmaster import __version__
from simmaster.launch.limits import usable_cores

from speed.tables import LIMIT, OURS, Table


def summarise(table: Table, name: str) -> dict | None:
    """One contender's row. None if it is missing."""
    if not (samples := table.samples[name]):
        return None
    values, latencies = [each.value for each in samples], [1e3 * t for each in samples for t in each.latencies]
    return {
        "median": statistics.median(values),
        "values": values,
        "peak_mib": max((each.peak_mib for each in samples if each.peak_mib), default=None),
        "latency_ms": {"median": np.median(latencies), "p99": np.percentile(latencies, 99)} if latencies else None,
        "settings": table.settings.get(name, ""),
        "details": {key: [each.details[key] for each in samples] for key in samples[0].details},
    }


def as_text(table: Table) -> str:
    lines, width = [f"{table.title}: {table.unit}, median (range)"], max(map(len, table.samples))
    for name in table.samples:
        if (row := summarise(table, name)) is None:
            lines.append(f"  {name:<{width}}  {'missing':>9}  Add --install-peers.")
            continue
        spread = f"({_number(min(row['values']))} to {_number(max(row['values']))})" * (len(row["values"]) > 1)
        extras = [
            row["peak_mib"] and f"peak {row['peak_mib']:,.0f} MiB",
            row["latency_ms"] and "actions in {median:.1f} ms, 99 % within {p99:.0f}".format(**row["latency_ms"]),
            ", ".join(f"{key.replace('_', ' ')} {_number(table.median(name, key))}" for key in row["details"]),
            row["settings"],
        ]
        lines.append(f"  {name:<{width}}  {_number(row['median']):>9}  {spread:<20}  {'; '.join(filter(None, extras))}")
    for ratio in table.ratios:
        value = "not measured" if ratio.value is None else f"{ratio.value:.2f}"
        lines.append(f"  {ratio.name}: {value}" + f", which {ratio.verdict}" * bool(ratio.verdict))
    return "\n".join(line.rstrip() for line in [*lines, *(f"  {remark}" for remark in table.remarks)])


def write_json(tables: Sequence[Table], path: Path) -> None:
    """A time that never came is null."""
    results = {
        "cores": usable_cores(),
        "versions": {"simmaster": __version__, **{name: version(name) for name in ("torch", "ale-py")}},
        "tables": [
            {
                "title": table.title,
                "unit": table.unit,
                "contenders": {name: summarise(table, name) for name in table.samples},
                "ratios": [ratio._asdict() for ratio in table.ratios],
                "remarks": table.remarks,
            }
            for table in tables
        ],
    }
    finite = json.loads(json.dumps(results), parse_constant=lambda _: None)
    path.write_text(json.dumps(finite, indent=1) + "\n")


def write_chart(tables: Sequence[Table], path: Path) -> None:
    """A bar for each median, with a line across its range."""
    from matplotlib.figure import Figure

    columns = min(2, len(tables))
    rows = math.ceil(len(tables) / columns)
    figure = Figure(figsize=(6.2 * columns, 1.9 * rows), layout="constrained")
    for index, table in enumerate(tables, 1):
        axes = figure.add_subplot(rows, columns, index)
        for place, name in enumerate(table.samples):
            row = summarise(table, name)
            if row is None or not math.isfinite(row["median"]):
                axes.text(0, place, " missing" if row is None else " never", va="center", color="grey")
                continue
            values = [value for value in row["values"] if math.isfinite(value)]
            colour = "#2563eb" if name.startswith(OURS) else "#d4d4d8" if name == LIMIT else "#94a3b8"
            axes.barh(place, row["median"], 0.7, color=colour)
            axes.hlines(place, min(values), max(values), color="black", linewidth=1)
            axes.text(max(values), place, f"  {_number(row['median'])}", va="center")
        axes.set_yticks(range(len(table.samples)), table.samples)
        axes.set(xticks=[], xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(len(table.samples) - 0.5, -0.5))
        axes.set_title(f"{table.title}\n{table.unit}", loc="left", fontsize=10, parse_math=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)


def _number(value: float) -> str:
    return "never" if math.isinf(value) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
