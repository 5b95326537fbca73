"""What a run leaves behind, and when: logs, checkpoints and the summary."""

import logging
import platform
import time
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

import simmaster
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.policy.tensors import Tensors
from simmaster.report.display import Display
from simmaster.runtime.checkpoints import Checkpoints, weights_sha256
from simmaster.runtime.folder import RunFolder
from simmaster.runtime.meter import Meter
from simmaster.training.setup import DEFAULT_POLICY, Setup

_REPORT_SECONDS = 2.0
_PAGE_SHARE = 0.002  # Of the time, at most: the page rereads a log that only grows.
_FEWEST_REPORTS = 100  # So that a run of a few seconds still has a curve.


class Recorder:
    """Used by the caller's thread alone, so the master and the learner never wait for a disk or a terminal."""

    def __init__(self, folder: RunFolder, display: Display, setup: Setup, config: Config, config_text: str):
        self._checkpoints = Checkpoints(folder.path / "checkpoints")
        self._folder, self._display, self._setup, self._settings = folder, display, setup, config.run
        self._config, self._config_text = config, config_text
        self._trainer = setup.trainers[DEFAULT_POLICY]
        self._meter: Meter | None = None
        self._updates = 0
        self._snapshots: dict[str, Future[Tensors]] = {}
        self._digest: str | None = None
        self._last_save = self._next_page = 0.0

    @property
    def seconds(self) -> float:
        """How long training has gone on."""
        return self._meter.seconds if self._meter else 0.0

    def begin(self, meter: Meter) -> None:
        """Start the clock."""
        self._meter, self._last_save = meter, time.monotonic()

    def tick(self) -> None:
        """Write whatever is due."""
        assert self._meter is not None
        self._folder.log_episodes(self._setup.scoreboard.take())
        seconds, steps = self._meter.since_report()
        due = not self._updates or seconds >= _REPORT_SECONDS or steps >= self._settings.steps / _FEWEST_REPORTS
        updates = self._trainer.learning.updates
        if due and updates > self._updates:  # Just after an update, so that rates cover whole cycles.
            self._report()
        self._updates = updates
        self._display.progress(self._trainer.pacing.steps, self.seconds)
        if not self._snapshots and time.monotonic() - self._last_save >= self._settings.checkpoint_seconds:
            self._snapshots = {name: trainer.learning.snapshot() for name, trainer in self._setup.trainers.items()}
        if self._snapshots and all(snapshot.done() for snapshot in self._snapshots.values()):
            snapshots, self._snapshots = self._snapshots, {}
            self._save({name: snapshot.result() for name, snapshot in snapshots.items()})
            if time.monotonic() >= self._next_page:
                self._write_page(self._summary("running", None, None))

    def save_at_rest(self) -> None:
        """Write a checkpoint, and any report still owed, before the master has started or after it has ended."""
        self._report()
        self._save(self._states())

    def summarise(self, status: str, reason: str, error: str | None = None) -> dict[str, Any]:
        """Write `summary.json` and the page, show the summary, and give it."""
        summary = self._summary(status, reason, error)
        self._folder.write_summary(summary)
        self._write_page(summary)
        self._display.ended(summary, self._checkpoints.latest)
        return summary

    def _write_page(self, summary: dict[str, Any]) -> None:
        began = time.monotonic()
        try:
            self._folder.write_page(f"{self._config.algorithm.name.upper()} on {self._config.env.name}", summary)
        except (OSError, ConfigError) as error:  # A page is not worth a run.
            logging.getLogger("simmaster").warning("report.html was not written: %s", error)
        self._next_page = began + (time.monotonic() - began) / _PAGE_SHARE

    def _summary(self, status: str, reason: str | None, error: str | None) -> dict[str, Any]:
        steps, seconds = self._trainer.pacing.steps, self.seconds
        learner = self._trainer.learning.learner
        return {
            "status": status,
            "stop_reason": reason,
            "error": error,
            "run_dir": str(self._folder.path),
            "steps": steps,
            "seconds": round(seconds, 3),
            "steps_per_second": round(steps / seconds, 1) if seconds else 0.0,
            "updates": learner.updates,
            "episodes": self._setup.scoreboard.episodes,
            "return_mean": self._setup.scoreboard.mean,
            "restarts": 0,  # A simulator's failure ends the run.
            "device": str(learner.policy.device),
            "weights_sha256": self._digest,
            "versions": {
                "simmaster": simmaster.__version__,
                "python": platform.python_version(),
                **{package: version(package) for package in ("torch", "numpy", "gymnasium", "ale-py")},
            },
        }

    def _report(self) -> None:
        if self._meter is not None and (metrics := self._meter.report()):
            self._folder.log_metrics(metrics)
            self._display.report(metrics)

    def _states(self) -> dict[str, Tensors]:
        return {name: trainer.learning.learner.state_dict() for name, trainer in self._setup.trainers.items()}

    def _save(self, states: dict[str, Tensors]) -> None:
        scoreboard = self._setup.scoreboard
        self._folder.log_episodes(scoreboard.take())
        facts = {
            "seconds": self.seconds,
            "episodes": scoreboard.episodes,
            "return_mean": (mean := scoreboard.mean),
            "log_bytes": self._folder.sync_logs(),
            "spaces": dict.fromkeys(states, self._setup.spaces.describe()),
            "masked": {name: trainer.masked for name, trainer in self._setup.trainers.items()},
            "config": self._config_text,
        }
        score = mean if scoreboard.episodes >= self._settings.return_window else None  # Not on a lucky few.
        self._checkpoints.save(states, self._trainer.pacing.steps, score, facts)
        self._digest, self._last_save = weights_sha256(states), time.monotonic()
