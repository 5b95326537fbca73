"""What a run tells of itself, and when: its logs, its callbacks, its page and its summary."""

import logging
import platform
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import simmaster
from simmaster.config.loading import plain_config
from simmaster.config.schema import Config
from simmaster.config.secrets import as_saved
from simmaster.config.values import params_to_json
from simmaster.config.yaml_text import Document, dump
from simmaster.errors import ConfigError, name_of
from simmaster.evaluation.evaluator import Evaluator
from simmaster.launch.restarts import Restarts
from simmaster.report.display import Display
from simmaster.rundir.folder import RunFolder
from simmaster.rundir.resume import StartingPoint
from simmaster.runtime.callbacks import Callback, Requests, Run, call_back
from simmaster.runtime.checkpointer import Checkpointer
from simmaster.runtime.engine import Engine
from simmaster.runtime.metrics import MetricsMeter
from simmaster.runtime.user_states import UserStates

_REPORT_SECONDS = 2.0
_PAGE_SHARE = 0.002  # Of the time, at most: the page rereads a log that only grows.
_FEWEST_REPORTS = 100  # So that a run of a few seconds still has a curve.


class Recorded(NamedTuple):
    """The facts of a checkpoint that say what was trained: the text of `config.yaml`, and where its code came from."""

    config: str
    provenance: dict[str, Any]


class Recorder:
    """Used by the caller's thread alone, so the master and the learner never wait for a disk, terminal or callback."""

    def __init__(
        self,
        config: Config,
        engine: Engine,
        start: StartingPoint,
        folder: RunFolder,
        display: Display,
        evaluator: Evaluator | None,
        callbacks: Sequence[Callback],
        restarts: Restarts,
        user_states: UserStates,
        recorded: Recorded,
    ) -> None:
        setup, send_params = engine.setup, engine.controls.set_env_params
        self.checkpointer = Checkpointer(folder, setup, config, evaluator, self._facts, user_states, engine.watchdog)
        self.requests = Requests(partial(self.checkpointer.save_now, keep=True), send_params, start.env_params)
        self._start, self._restarts, self._liaison, self._controls = start, restarts, engine.sync, engine.controls
        self._run = Run(folder.lock_folder, plain_config(config), self.requests)
        self._environments = evaluator.numbers.stop if evaluator else config.env.count
        self._config, self._setup, self._folder, self._display = config, setup, folder, display
        self._callbacks, self._progress = callbacks, setup.progress
        self._recorded, self._steps_at_start = recorded, self._progress.steps
        self._meter: MetricsMeter | None = None
        self._updates, self._reported, self._next_page = self._progress.updates, False, 0.0
        self._ended_at: float | None = None

    @property
    def seconds(self) -> float:
        """How long training has gone on, before any resume too."""
        return self._ended_at or (self._meter.seconds if self._meter else self._start.seconds)

    @property
    def seconds_this_time(self) -> float:
        """The same since the last resume."""
        return self.seconds - self._start.seconds

    @property
    def is_resumed(self) -> bool:
        """Whether the run has a checkpoint from an earlier invocation."""
        return self._start.checkpoint is not None

    @property
    def has_stepped(self) -> bool:
        """Whether a step has been taken since the run was last started."""
        return self._progress.steps > self._steps_at_start

    def begin(self) -> None:
        """Start the clock."""
        self._meter = MetricsMeter(self._setup, self._controls, self._start.seconds)

    def tick(self) -> None:
        """Write whatever is due."""
        assert self._meter is not None
        self._folder.log("episodes", self._setup.stats.take())
        self._log_restarts()
        self.log_evaluations()
        seconds, steps = self._meter.since_report()
        due = not self._reported or seconds >= _REPORT_SECONDS or steps >= self._config.run.steps / _FEWEST_REPORTS
        updates = self._progress.updates
        if due and updates > self._updates:  # Just after an update, so that rates cover whole cycles.
            self._report(self._callbacks)
        self._updates = updates
        self._display.progress(self._progress.steps, self.seconds)
        if self.checkpointer.tick() and time.monotonic() >= self._next_page:
            self._write_page(self._summary("running", None, None))

    def end(self, with_callbacks: bool) -> None:
        """Stop the clock, once the master has ended, and write any report still owed."""
        self._ended_at = self.seconds
        self._report(self._callbacks if with_callbacks and not self.requests.stopping else (), last=True)

    def log_evaluations(self) -> None:
        """Write one, if it has finished."""
        if (record := self.checkpointer.evaluation()) is not None:
            self._folder.log_evaluation(record)
            self._display.evaluated(record)

    def summarise(self, status: str, reason: str, error: str | None = None) -> dict[str, Any]:
        """Write `summary.json` and the page, show the summary, and give it."""
        summary = self._summary(status, reason, error)
        self._log_restarts()
        self._folder.write_summary(summary)
        self._write_page(summary)
        self._display.ended(summary, self.checkpointer.checkpoints.latest)
        return summary

    def _report(self, callbacks: Sequence[Callback], last: bool = False) -> None:
        if self._meter is not None and (metrics := self._meter.report(last)):
            self._reported = True
            metrics |= {"restarts": self._restarts.total, **self.checkpointer.scores}
            try:
                call_back(callbacks, self._run, self.requests, metrics)
            finally:
                self._folder.log_metrics(metrics)
            self._display.report(metrics)

    def _log_restarts(self) -> None:
        when = {"steps": self._progress.steps, "seconds": round(self.seconds, 3)}
        self._folder.log("restarts", (when | record for record in self._restarts.take()))

    def _write_page(self, summary: dict[str, Any]) -> None:
        began, name = time.monotonic(), name_of(self._config.algorithm.name)
        try:
            self._folder.write_page(f"{name} on {self._config.env.name}", summary)
        except (OSError, ConfigError) as error:  # A page is not worth a run.
            logging.getLogger("simmaster").warning("report.html was not written: %s", error)
        self._next_page = began + (time.monotonic() - began) / _PAGE_SHARE

    def _summary(self, status: str, reason: str | None, error: str | None) -> dict[str, Any]:
        steps, seconds = self._progress.steps, self.seconds
        learners, stats = self._setup.learners, self._setup.stats
        return {
            "status": status,
            "stop_reason": reason,
            "error": error,
            "run_dir": str(self._folder.path),
            "steps": steps,
            "seconds": round(seconds, 3),
            "steps_per_second": round(steps / seconds, 1) if seconds else 0.0,
            "updates": sum(learner.updates for learner in learners.values()),
            "episodes": sum(stats.episodes.values()),
            "return_mean": stats.mean(stats.lead),
            **self.checkpointer.scores,
            "restarts": self._restarts.total,
            "device": str(learners[stats.lead].policy.device),
            "weights_sha256": self.checkpointer.digest,
            **(
                {"policies": {name: self._summary_of(name) for name in learners}} if self._setup.mapping.several else {}
            ),
            **({"ranks": self._liaison.summary()} if self._liaison else {}),
            "versions": {
                "simmaster": simmaster.__version__,
                "python": platform.python_version(),
                **{package: version(package) for package in ("torch", "numpy", "gymnasium", "ale-py")},
            },
        }

    def _summary_of(self, name: str) -> dict[str, Any]:
        return {
            "train": name in self._progress.learning,
            "steps": self._progress.steps_of(name),
            "updates": self._setup.learners[name].updates,
            "episodes": self._setup.stats.episodes[name],
            "return_mean": self._setup.stats.mean(name),
            "weights_sha256": self.checkpointer.digests.get(name),
        }

    def _facts(self) -> dict[str, Any]:
        mapping, (episodes, scores) = self._setup.mapping, self._setup.stats.take_with_state()
        self._folder.log("episodes", episodes)
        self._log_restarts()
        return {
            "seconds": self.seconds,
            **scores[mapping.lead],
            "episodes": sum(own["episodes"] for own in scores.values()),
            **(
                {"policies": {name: own | {"steps": self._progress.steps_of(name)} for name, own in scores.items()}}
                if mapping.several
                else {}
            ),
            "restarts": self._restarts.total,
            "resumes": self._start.resumes,
            "log_bytes": self._folder.log_bytes(),
            "spaces": {name: spaces.describe() for name, spaces in mapping.spaces.items()},
            "masked": {name: self._progress.masked(name) for name in mapping.spaces},
            "environments": self._environments,
            "env_params": params_to_json(as_saved(self.requests.env_params)),
            **self._what_was_trained()._asdict(),
            "simmaster": simmaster.__version__,
        }

    def _what_was_trained(self) -> Recorded:
        """A resumed run's new config goes on record only once it has been used. Before a step, only `eval` can be."""
        if (earlier := self._start.checkpoint) is None or self.has_stepped:
            return self._recorded
        text, evaluation = earlier.facts["config"], Document(self._recorded.config, "the config").value["eval"]
        text = text if evaluation == earlier.config["eval"] else dump(earlier.config | {"eval": evaluation})
        return Recorded(text, earlier.facts["provenance"])
