"""`Recorder`: deciding what a run logs and when, and building its summary. `RunFolder` does the writing."""

import logging
import platform
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import simmaster
from simmaster.errors import ConfigError, name_of
from simmaster.rundir.checkpoints import Digests
from simmaster.rundir.folder import RunFolder
from simmaster.rundir.logs import last_record
from simmaster.rundir.provenance import library_versions
from simmaster.runtime.context import RunContext
from simmaster.runtime.engine import Engine
from simmaster.runtime.metrics import MetricsMeter

_REPORT_SECONDS = 2.0
_PAGE_SHARE = 0.002  # The most of the time that the page may take, since it rereads a log that only grows.
_FEWEST_REPORTS = 100  # This gives a run of a few seconds a curve too.


class Recorder:
    """Times a run, and logs its episodes, metrics and summary from `train`'s thread, so no learner waits for a disk.

    With `keeps_scores`, a resumed run goes on reporting its last evaluation until it has a new one.
    """

    def __init__(self, context: RunContext, engine: Engine, folder: RunFolder, keeps_scores: bool) -> None:
        self._context, self._engine, self.folder = context, engine, folder
        self._progress, self._display, self._restarts = engine.progress, context.display, context.restarts
        self._meter: MetricsMeter | None = None
        self._batches = self._progress.batches
        self._has_reported, self._next_page = False, 0.0
        self._ended_at: float | None = None
        self.eval_scores: dict[str, float | None] = {}
        """The latest evaluation's scores, as the metrics and the summary name them."""
        if context.eval_envs is not None:
            last = folder.last_evaluation() if keeps_scores else None
            self.eval_scores = _as_metrics(last) if last else {"eval_return_mean": None}

    @property
    def seconds(self) -> float:
        """The time that training has taken, over all resumes."""
        return self._ended_at or (self._meter.seconds if self._meter else self._context.start.seconds)

    @property
    def owes_a_report(self) -> bool:
        """Whether a deterministic run has gone beyond its last line of metrics, perhaps before it was resumed."""
        if not self._context.config.run.deterministic:
            return False
        logged = last_record(self.folder.locked.pinned / "metrics.jsonl") or {"steps": 0, "updates": 0}
        return (logged["steps"], logged["updates"]) < (self._progress.steps, self._progress.updates)

    def start_clock(self) -> None:
        engine = self._engine
        self._meter = MetricsMeter(engine.learners, engine.progress, engine.driver, self._context.start.seconds)

    def stop_clock(self) -> None:
        self._ended_at = self.seconds

    def log_events(self) -> None:
        """Log the episodes and restarts since the last call."""
        self.folder.log("episodes", self._progress.stats.take())
        self._log_restarts()

    def is_report_due(self) -> bool:
        """Return whether to report now. That is only just after an update, so that throughput covers whole cycles."""
        assert self._meter is not None
        seconds, steps = self._meter.since_report()
        is_late = seconds >= _REPORT_SECONDS or steps >= self._context.config.run.steps / _FEWEST_REPORTS
        before, self._batches = self._batches, self._progress.batches
        return (is_late or not self._has_reported) and self._batches > before

    def measure(self, last: bool = False, even_if_stale: bool = False) -> dict[str, Any] | None:
        """Return the next line of `metrics.jsonl`, or None if there is nothing new."""
        even_if_stale |= last and self.owes_a_report
        if self._meter is None or not (metrics := self._meter.report(last, even_if_stale)):
            return None
        self._has_reported = True
        return metrics | {"restarts": self._restarts.total}

    def log_evaluation(self, record: dict[str, Any]) -> None:
        if gif := record.pop("video", None):
            record["video"] = self.folder.write_video(record["steps"], gif)
        self.eval_scores = _as_metrics(record)
        self.folder.log_evaluation(record)
        self._display.evaluated(record)

    def flush(self) -> dict[str, Any]:
        """Write pending log lines, and return the counters and log sizes that a checkpoint must save."""
        episodes, scores = self._progress.stats.take_with_state()
        self.folder.log("episodes", episodes)
        self._log_restarts()
        each = {name: own | {"steps": self._progress.steps_of(name)} for name, own in scores.items()}
        return {
            "seconds": self.seconds,
            **scores[self._progress.stats.lead],
            "episodes": sum(own["episodes"] for own in scores.values()),
            **({"policies": each} if self._context.mapping.several else {}),
            "restarts": self._restarts.total,
            "log_bytes": self.folder.log_bytes(),
        }

    def refresh_page(self, digests: Digests) -> None:
        """Rewrite `report.html` during the run, unless it was written too recently for what that costs."""
        if time.monotonic() >= self._next_page:
            self._write_page(self._summary("running", None, None, digests))

    def summarise(
        self, status: str, reason: str, error: str | None, digests: Digests, checkpoint: Path | None
    ) -> dict[str, Any]:
        """Write `summary.json` and `report.html`, and show and return the summary. `digests` hash the saved weights."""
        summary = self._summary(status, reason, error, digests)
        self._log_restarts()
        self.folder.write_summary(summary)
        self._write_page(summary)
        self._display.ended(summary, checkpoint)
        return summary

    def _log_restarts(self) -> None:
        when = {"steps": self._progress.steps, "seconds": round(self.seconds, 3)}
        self.folder.log("restarts", (when | record for record in self._restarts.take()))

    def _write_page(self, summary: dict[str, Any]) -> None:
        began, config = time.monotonic(), self._context.config
        try:
            self.folder.write_page(f"{name_of(config.algorithm.name)} on {config.env.name}", summary)
        except (OSError, ConfigError) as error:  # A run should not fail for the sake of its page.
            logging.getLogger("simmaster").warning("report.html was not written: %s", error)
        self._next_page = began + (time.monotonic() - began) / _PAGE_SHARE

    def _summary(self, status: str, reason: str | None, error: str | None, digests: Digests) -> dict[str, Any]:
        steps, seconds, stats = self._progress.steps, self.seconds, self._progress.stats
        learners, sync = self._engine.learners, self._engine.sync
        policies = {
            name: {
                "train": name in self._progress.learning,
                "steps": self._progress.steps_of(name),
                "updates": learner.updates,
                "episodes": stats.episodes[name],
                "return_mean": stats.mean(name),
                "weights_sha256": digests.by_policy.get(name),
            }
            for name, learner in learners.items()
        }
        return {
            "status": status,
            "stop_reason": reason,
            "error": error,
            "run_dir": str(self.folder.path),
            "steps": steps,
            "seconds": round(seconds, 3),
            "steps_per_second": round(steps / seconds, 1) if seconds else 0.0,
            "updates": sum(learner.updates for learner in learners.values()),
            "episodes": sum(stats.episodes.values()),
            "return_mean": stats.mean(stats.lead),
            **self.eval_scores,
            "restarts": self._restarts.total,
            "exact": self._context.config.run.deterministic and self._progress.why_inexact is None,
            **({"why_inexact": self._progress.why_inexact} if self._progress.why_inexact else {}),
            "device": str(learners[stats.lead].policy.device),
            "compute_path": next(iter(self._progress.learning.values())).path,
            "weights_sha256": digests.whole,
            **({"policies": policies} if self._context.mapping.several else {}),
            **({"ranks": sync.summary()} if sync else {}),
            "versions": {
                "simmaster": simmaster.__version__,
                "python": platform.python_version(),
                **library_versions(),
            },
        }


def _as_metrics(evaluation: Mapping[str, Any]) -> dict[str, float | None]:
    infos = {f"eval/info/{name}": mean for name, mean in evaluation["info"].items()}
    return {"eval_return_mean": evaluation["return_mean"], **infos}
