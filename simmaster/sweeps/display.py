"""Showing a sweep's progress: as one live table in a terminal, or else as a line for each run's start and end."""

import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from simmaster.config.schema import RunConfig
from simmaster.report.lines import SUCCESSES, describe_success, print_line, success_rate
from simmaster.report.terminal import live_console
from simmaster.report.text import duration, number, printable
from simmaster.rundir.logs import evaluation_scores, last_record
from simmaster.rundir.sweep_file import SweepRecord, SweepRun

_LINE_SECONDS, _REFRESH_SECONDS = 30.0, 1.0
# In this order the statuses get the table's rows, if there are too few.
_STYLES = {"running": "bold", "failed": "red", "interrupted": "yellow", "finished": "green"}
_STYLES |= {"paused": "dim", "pruned": "dim", "waiting": "dim"}


def open_sweep_display(folder: Path, record: SweepRecord, progress: bool) -> "SweepLines":
    console = live_console() if progress else None
    return SweepLines(folder, record, progress) if console is None else SweepTable(folder, record, console)


def count_statuses(record: SweepRecord) -> str:
    counts = Counter(run.status for run in record.runs)
    return ", ".join(f"{counts[status]:,} {status}" for status in _STYLES if counts[status])  # type: ignore[index]


class SweepLines:
    """Prints a line as each run starts and ends, and now and then one for each that is running, if `is_shown`."""

    def __init__(self, folder: Path, record: SweepRecord, is_shown: bool) -> None:
        self._folder, self._record, self._is_shown = folder, record, is_shown
        self._budgets: dict[str, tuple[int, float | None]] = {}
        self._began = self._shown = time.monotonic()
        self._metric = None if record.metric in ("return_mean", *SUCCESSES) else record.metric
        """What the sweep scores by, unless that is shown anyway."""

    def say(self, line: str) -> None:
        if self._is_shown:
            print_line(line)

    def started(self, run: SweepRun, budget: RunConfig) -> None:
        self._budgets[run.name] = budget.steps, budget.seconds
        self._changed(run)

    def ended(self, run: SweepRun) -> None:
        self._changed(run)

    def refresh(self) -> None:
        if time.monotonic() >= self._shown + _LINE_SECONDS:
            self._shown = time.monotonic()
            for run in (each for each in self._record.runs if each.status == "running"):
                self._changed(run)

    def close(self) -> None:
        """Restore the terminal."""

    def _changed(self, run: SweepRun) -> None:
        line = f"{duration(time.monotonic() - self._began)}  {run.name}  {run.status}"
        if metrics := last_record(self._folder / run.name / "metrics.jsonl"):
            line += f"  steps {self._position(run, metrics)}  return {number(metrics['return_mean'])}"
            line += describe_success(metrics, "  ")
            line += f"  {self._metric} {self._score(run, metrics)}" if self._metric else ""
        self.say(f"{line}: {run.error.strip().splitlines()[-1]}" if run.error else line)

    def _score(self, run: SweepRun, metrics: Mapping[str, Any]) -> str:
        evaluation = last_record(self._folder / run.name / "eval.jsonl")
        score = {**metrics, **(evaluation_scores(evaluation) if evaluation else {})}.get(str(self._metric))
        return number(score if isinstance(score, int | float) else None)

    def _position(self, run: SweepRun, metrics: Mapping[str, Any]) -> str:
        if run.status != "running":
            return f"{metrics['steps']:,}"
        steps, seconds = self._budgets[run.name]
        share = max(metrics["steps"] / max(1, steps), metrics["seconds"] / seconds if seconds else 0)
        return f"{metrics['steps']:,} ({min(1, share):.0%})"


class SweepTable(SweepLines):
    """Redraws a table with a row for each run, or for as many as fit."""

    def __init__(self, folder: Path, record: SweepRecord, console: Console) -> None:
        super().__init__(folder, record, True)
        self._console, self._live = console, Live(console=console, auto_refresh=False)

    def refresh(self) -> None:
        if time.monotonic() >= self._shown + _REFRESH_SECONDS:
            self._draw()

    def close(self) -> None:
        if self._live.is_started:
            self._draw()
        with suppress(OSError):
            self._live.stop()

    def _changed(self, run: SweepRun) -> None:
        self._draw()

    def _draw(self) -> None:
        self._shown, runs = time.monotonic(), self._record.runs
        by_interest = sorted(runs, key=lambda run: list(_STYLES).index(run.status))
        shown = {run.name for run in by_interest[: max(1, self._console.height - 5)]}
        logged = [
            (run, last_record(self._folder / run.name / "metrics.jsonl") or {}) for run in runs if run.name in shown
        ]
        has_success = any(success_rate(metrics) is not None for _, metrics in logged)
        table = Table(box=None, header_style="dim", pad_edge=False)
        table.add_column("run", overflow="fold")
        table.add_column("status", no_wrap=True)
        for name in filter(None, ["steps", "steps/s", "return", self._metric, "success" if has_success else None]):
            table.add_column(Text(printable(name)), justify="right", no_wrap=True)
        for run, metrics in logged:
            cells = []
            if metrics:
                cells = [
                    self._position(run, metrics),
                    f"{metrics['steps_per_second']:,.0f}",
                    number(metrics["return_mean"]),
                ]
                cells += [self._score(run, metrics)] if self._metric else []
                cells += [] if (rate := success_rate(metrics)) is None else [f"{rate:.0%}"]
            table.add_row(Text(printable(run.name)), Text(run.status, _STYLES[run.status]), *cells)
        footer = Text(f"{duration(self._shown - self._began)}   {count_statuses(self._record)}", "bold")
        with suppress(OSError):
            self._live.start()
            self._live.update(Group(table, footer), refresh=True)
