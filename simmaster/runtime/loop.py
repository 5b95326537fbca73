"""`RunLoop`: a run's main loop, which reports, checkpoints and evaluates until a stopping rule is met."""

import logging
import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from simmaster.config.loading import plain_config
from simmaster.errors import Interrupted, RunError, SimmasterError, suggest
from simmaster.evaluation.evaluator import Evaluator, Scores
from simmaster.runtime.callbacks import Requests, Run, call_back
from simmaster.runtime.checkpointer import Checkpointer
from simmaster.runtime.context import RunContext
from simmaster.runtime.engine import TICK_SECONDS, Engine
from simmaster.runtime.recorder import Recorder

_log = logging.getLogger("simmaster")


class RunLoop:
    """Starts the engine, lets the recorder, the checkpointer and the evaluator work, and applies the stopping rules."""

    def __init__(
        self,
        context: RunContext,
        engine: Engine,
        recorder: Recorder,
        checkpointer: Checkpointer,
        evaluator: Evaluator | None,
    ) -> None:
        assert context.folder is not None
        self._context, self._config, self._engine = context, context.config, engine
        self._recorder, self._checkpointer, self._evaluator = recorder, checkpointer, evaluator
        save = partial(checkpointer.save_now, keep=True)
        self._requests = Requests(save, self._set_env_params, context.start.env_params)
        self._has_missed_score = False
        self._run = Run(context.folder, plain_config(context.config), self._requests)

    def run(self) -> dict[str, Any]:
        """Train and return the summary. On an error or interruption, save what can be saved and then raise."""
        try:
            if self._context.start.checkpoint is None:
                has_cloned = self._config.demonstrations is not None
                self._checkpointer.save_now(keep=has_cloned, evaluate=has_cloned)
            if (reason := self._engine.start(self._rule_met())) is None:  # A resumed run may have finished already.
                self._await_first_step()
                while (reason := self._tick()) is None:
                    pass
            elif self._recorder.owes_a_report:
                self._recorder.start_clock()
            self._engine.halt(reason)
            self._engine.check()
            self._refuse_empty_success(reason)
            if reason == "steps" and self._config.run.steps and not self._engine.progress.updates:
                _log.warning("the run has made no update: its steps were too few for one, or _on_segment dropped them.")
            self._recorder.stop_clock()
            self._conclude()
            return self._summarise("finished", reason)
        except (KeyboardInterrupt, SystemExit) as interruption:
            self._engine.halt(interruption)
            cause = "SystemExit" if isinstance(interruption, SystemExit) else "SIGINT"
            self._abort("interrupted", interruption.signal.name if isinstance(interruption, Interrupted) else cause)
            raise
        except Exception as error:
            self._engine.halt(error)
            failure = self._engine.failure(error)
            self._abort("failed", "error", str(failure))
            raise failure from (error.__cause__ if isinstance(error, SimmasterError) else error)

    def _set_env_params(self, params: dict[str, Any]) -> None:
        if self._config.run.deterministic:
            self._engine.progress.lose_exactness("a callback has set env params, at a step that followed the clock.")
        self._engine.driver.set_env_params(params)

    def _await_first_step(self) -> None:
        """Wait for the first action, and start the clock. With only external simulators, `run.seconds` limits this."""
        limit = math.inf if self._context.launcher.names else self._config.run.seconds or math.inf
        deadline = time.monotonic() + limit
        while not self._engine.progress.began and self._engine.watch(TICK_SECONDS / 10) is None:
            if time.monotonic() >= deadline:
                raise RunError(f"no simulator came to {self._config.simulators.listen} within run.seconds ({limit:g}).")
        self._recorder.start_clock()

    def _tick(self) -> str | None:
        """Run one pass of the loop: check for failures, then log, report and save as due. Return any stop reason."""
        stopped = self._engine.watch(TICK_SECONDS)
        self._recorder.log_events()
        self._record_evaluation()
        if self._recorder.is_report_due():
            self._report(self._recorder.measure(), with_callbacks=True)
        self._context.display.progress(self._engine.progress.steps, self._recorder.seconds)
        if self._checkpointer.tick():
            self._recorder.refresh_page(self._checkpointer.digests)
        return self._rule_met() or stopped

    def _record_evaluation(self) -> None:
        """Record an evaluation, if one has finished. The best one's snapshot becomes the best checkpoint."""
        if self._evaluator and (finished := self._evaluator.poll()):
            snapshot, scores = finished
            if (score := self._score_for_best(scores)) is not None:
                self._checkpointer.checkpoints.offer(snapshot, score)
            self._recorder.log_evaluation({"steps": snapshot.steps, "updates": snapshot.updates, **scores})

    def _score_for_best(self, scores: Scores) -> float | None:
        """Return the score that `eval.best_by` names, and warn the first time that it is missing."""
        assert self._config.eval is not None
        name, offered = self._config.eval.best_by, {f"info/{key}": mean for key, mean in scores["info"].items()}
        offered["return_mean"] = scores["return_mean"]
        if name not in offered and not self._has_missed_score:
            self._has_missed_score = True
            message = "eval.best_by is %s, which this evaluation's infos lack, so it cannot be the best. %s"
            _log.warning(message, name, suggest(name, offered))
        return offered.get(name)

    def _report(self, metrics: dict[str, Any] | None, with_callbacks: bool) -> None:
        """Write a line of metrics, with whatever the callbacks add to it, even if one of them fails."""
        if metrics:
            metrics |= self._recorder.eval_scores
            try:
                call_back(self._context.callbacks if with_callbacks else (), self._run, self._requests, metrics)
            finally:
                self._recorder.folder.log_metrics(metrics)
            self._context.display.report(metrics)

    def _rule_met(self) -> str | None:
        if self._requests.stopping:
            return "callback"
        is_late = self._recorder.seconds - self._context.start.seconds >= (self._config.run.seconds or math.inf)
        return self._engine.rule_met() or ("seconds" if is_late else None)

    def _refuse_empty_success(self, reason: str) -> None:
        """Raise `RunError` if the run used up its budget with no step, or with a simulator failure and no episode."""
        if reason not in ("steps", "seconds") or not self._engine.driver.has_started:
            return
        failure = self._engine.driver.unsolved_failure
        if not self._engine.has_stepped:
            cause = f", since {failure}" if failure else "."
            raise RunError(f"no step was completed within run.seconds ({self._config.run.seconds:g}){cause}")
        if failure and not self._engine.progress.stats.lead_totals[0]:
            raise RunError(f"run.{reason} ran out before any episode had ended, since {failure}")

    def _conclude(self) -> None:
        """Write the last metrics and checkpoint. The metrics wait for the last evaluation, to have its scores."""
        metrics, is_evaluated = self._recorder.measure(last=True, even_if_stale=self._evaluator is not None), False
        try:
            if self._evaluator is not None:
                self._checkpointer.save_now(evaluate=True)
                while self._evaluator.busy:
                    self._context.signals.check()
                    self._record_evaluation()
                    time.sleep(TICK_SECONDS / 5)
            is_evaluated = True
        finally:
            self._report(metrics, with_callbacks=is_evaluated and not self._requests.stopping)
        self._checkpointer.save_now(is_last=True)

    def _abort(self, status: str, reason: str, error: str | None = None) -> None:
        """Try to write the last metrics, checkpoint and summary, without letting a failure hide the original error."""
        if status == "interrupted":
            for stack in self._engine.watchdog.stuck():
                _log.warning("%s", stack)
        with suppress(Exception):
            self._recorder.stop_clock()
            self._report(self._recorder.measure(last=True), with_callbacks=False)
        try:
            if self._checkpointer.worth_saving or (status == "interrupted" and self._engine.has_stepped):
                self._checkpointer.save_now(is_last=True)
            elif self._engine.has_stepped:
                _log.warning("the run has made no update since it resumed, so its new steps are not saved.")
        except Exception as refusal:
            cause = refusal.strerror if isinstance(refusal, OSError) else refusal
            message = "the last checkpoint could not be written (%s), so a resume will go back to the one before."
            _log.warning(message, cause)
        with suppress(OSError):
            self._summarise(status, reason, error)

    def _summarise(self, status: str, reason: str, error: str | None = None) -> dict[str, Any]:
        checkpointer = self._checkpointer
        return self._recorder.summarise(status, reason, error, checkpointer.digests, checkpointer.checkpoints.latest)


def follow_first_rank(engine: Engine, folder: Path) -> dict[str, Any]:
    """Run the main loop of a rank other than 0, which writes no files, and return a short summary."""
    try:
        reason = engine.start(None)
        while reason is None:
            reason = engine.watch(TICK_SECONDS)
        engine.halt(reason)
        engine.check()
    except Exception as error:
        engine.halt(failure := engine.failure(error))
        raise failure from (error.__cause__ if isinstance(error, SimmasterError) else error)
    except BaseException as interruption:
        engine.halt(interruption)
        raise
    sync, stats = engine.sync, engine.progress.stats
    assert sync is not None
    return {
        "status": "finished",
        "stop_reason": reason,
        "run_dir": str(folder),
        "steps": engine.progress.steps,
        "return_mean": sync.statuses[0]["return_mean"] if sync.statuses else stats.mean(stats.lead),
        "weights_sha256": sync.digest(),
        "ranks": sync.summary(),
    }
