"""Showing a run's progress as a live panel in a terminal."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from simmaster.report.bottleneck import PARTS
from simmaster.report.chart import Samples
from simmaster.report.display import Plan
from simmaster.report.lines import Lines, describe_data, describe_evaluation, describe_returns, describe_success
from simmaster.report.text import duration, number, printable, sparkline

_REFRESH_SECONDS = 0.5
_WIDEST = 100
_LOSSES = {"policy": "policy_loss", "value": "value_loss", "entropy": "entropy", "KL": "approx_kl"}
_LOSSES |= {"critic": "critic_loss", "TD": "q_loss", "mean Q": "q_mean", "temperature": "temperature"}
_LOSSES |= {"ω": "omega", "novelty": "novelty"}


class Dashboard(Lines):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._live = Live(console=console, auto_refresh=False, redirect_stderr=os.isatty(2))
        self._metrics: Mapping[str, Any] = {}
        self._returns = Samples()
        self._next_refresh = 0.0
        self._evaluation: list[tuple[str, RenderableType]] = []

    def starting(self, env: str, what: str) -> None:
        super().starting(env, what)
        self._title = printable(env)

    def training(self, plan: Plan) -> None:
        super().training(plan)
        self._live.start()
        self._draw(*(plan.resumed or (0, 0.0))[:2])

    def progress(self, steps: int, seconds: float) -> None:
        if seconds >= self._next_refresh:
            self._next_refresh = seconds + _REFRESH_SECONDS
            self._draw(steps, seconds)

    def report(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = metrics
        if metrics["return_mean"] is not None:
            self._returns.add(metrics["steps"], metrics["return_mean"])

    def evaluated(self, record: Mapping[str, Any]) -> None:
        self._evaluation = [("evaluation", f"{describe_evaluation(record)}, at {record['steps']:,} steps")]

    def ended(self, summary: Mapping[str, Any], checkpoint: Path | None) -> None:
        if self._metrics:
            self._metrics = {**self._metrics, **summary}
        self._draw(summary["steps"], summary["seconds"], ended=True)
        self.close()
        super().ended(summary, checkpoint)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()

    def _draw(self, steps: int, seconds: float, ended: bool = False) -> None:
        width = min(self._console.width - 3, _WIDEST)  # An echoed ^C must not wrap the last line.
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        table.add_column()
        for label, row in self._rows(steps, seconds, ended, width - 16):
            table.add_row(label, Text(row) if isinstance(row, str) else row)
        with suppress(OSError):
            self._live.update(Panel(table, title=Text(self._title), title_align="left", width=width), refresh=True)

    def _rows(self, steps: int, seconds: float, ended: bool, width: int) -> list[tuple[str, RenderableType]]:
        plan, m = self._plan, self._metrics
        share = plan.share_done(steps, seconds)
        timing = f"{share:.0%}   {steps:,} of {plan.steps:,} steps   {duration(seconds)}"
        if plan.seconds is not None:
            timing += f" of {duration(seconds - plan.since_resume(steps, seconds)[1] + plan.seconds)}"
        if not ended and (left := plan.seconds_left(steps, seconds)) is not None:
            timing += f"   {'' if plan.stop_at_return is None else 'at most '}{duration(left)} left"
        rows: list[tuple[str, RenderableType]] = [("progress", ProgressBar(1.0, share, width)), ("", timing)]
        if not m:
            return rows if ended else [*rows, ("", self._waiting_for(steps, seconds))]
        score = "no episode has ended yet"
        if m["return_mean"] is not None:
            target = "" if plan.stop_at_return is None else f"   stops at {number(plan.stop_at_return)}"
            score = f"{describe_returns(m)}{describe_success(m, '   ')}   {m['episodes']:,} episodes{target}"
        busy = ", ".join(f"{part} {m[f'{part}_busy']:.0%}" for part in PARTS)
        learning = f"update {m['updates']:,}   {describe_data(m)}   lr {m['lr']:.2g}"
        return [
            *rows,
            ("return", Text(score, style="bold")),
            ("", Text(sparkline(self._returns.points()[:, 1].tolist(), width), style="green")),
            *self._evaluation,
            ("speed", f"{m['steps_per_second']:,.0f} steps/s   {learning}"),
            ("computing", f"with {m['compute_path']}"),
            (
                "losses",
                "   ".join(f"{name} {m[key]:.2g}" for name, key in _LOSSES.items() if key in m)
                or ("" if m["updates"] else "none until the replay buffer has enough steps"),
            ),
            ("bottleneck", Text.assemble((m["bottleneck"], "bold yellow"), f" ({busy})")),
            *([("restarts", f"{m['restarts']:,}, with their causes in restarts.jsonl")] if m["restarts"] else []),
        ]
