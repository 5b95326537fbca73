"""A run's tables as plain data, with what produced them. The screen, the chart and the docs are drawn from this."""

import json
import platform
import re
import statistics
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np

from simmaster import __version__
from simmaster.launch.limits import usable_cores

from speed.showing import Glossary, as_text, marks_as_text, write_chart
from speed.tables import Table
from speed.versions import git


class Results:
    """Shows each table as it comes, and keeps them all in a folder as results.json and results.png."""

    def __init__(self, folder: Path, options: str) -> None:
        self._folder, self._glossary = folder, Glossary()
        self._record = {"options": options, **_circumstances(), "finished_suites": [], "tables": []}
        folder.mkdir(parents=True, exist_ok=True)
        print("Measuring on {cores} cores ({cpu}). Keep the machine idle.".format(**self._record), flush=True)

    def add_suite(self, suite: str, tables: Iterable[Table]) -> None:
        for table in tables:
            self._record["tables"].append(summary := summarise(table, suite))
            text = as_text(summary)
            print("", text, *self._glossary.explain(text), "", sep="\n", flush=True)
            self._save()
        self._record["finished_suites"].append(suite)

    def close(self) -> None:
        if tables := self._record["tables"]:
            self._save()
            write_chart(tables, self._folder / "results.png")
            print(f"{marks_as_text(tables)}\n\nWrote results.json and results.png in {self._folder}".strip())

    def _save(self) -> None:
        (self._folder / "results.json").write_text(json.dumps(self._record, indent=1, ensure_ascii=False) + "\n")


def _circumstances() -> dict:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = git("describe", "--always", "--dirty", "--exclude=*")
    return {
        "date": time.strftime("%Y-%m-%d"),
        "commit": commit and commit.decode().strip(),
        "cpu": re.sub(r"\((R|TM)\)", "", cpu[1]) if cpu else platform.machine(),
        "cores": usable_cores(),
        "versions": {"simmaster": __version__, **{name: version(name) for name in ("torch", "gymnasium", "ale-py")}},
    }


def summarise(table: Table, suite: str) -> dict:
    """Return a table as JSON would hold it. A time that never came is None, and so is a ratio with one."""
    summary = {
        "suite": suite,
        "title": table.title,
        "unit": table.unit,
        "contenders": {name: _row(table, name) for name in table.samples},
        "ratios": [ratio._asdict() | {"is_met": ratio.is_met} for ratio in table.ratios],
        "remarks": table.remarks,
    }
    return json.loads(json.dumps(summary), parse_constant=lambda _: None)


def _row(table: Table, name: str) -> dict:
    """Summarise one contender's samples. One that is missing has no `values`, and advice for its `settings`."""
    samples = table.samples[name]
    peaks = [each.peak_mib for each in samples if each.peak_mib]
    latencies = [1e3 * seconds for each in samples for seconds in each.latencies]
    return {
        "median": table.median(name),
        "values": [each.value for each in samples],
        "peak_mib": statistics.median(peaks) if peaks else None,
        "latency_ms": {"median": np.median(latencies), "p99": np.percentile(latencies, 99)} if latencies else None,
        "settings": table.settings.get(name, ""),
        "details": {key: table.median(name, key) for key in samples[0].details} if samples else {},
    }
