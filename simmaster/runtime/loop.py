"""Watching a run from its first step to its end, on the caller's thread."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simmaster.config.schema import Config
from simmaster.errors import Interrupted, RunError, SimmasterError
from simmaster.runtime.engine import TICK_SECONDS, Engine
from simmaster.runtime.ranks.sync import RankSync
from simmaster.runtime.recorder import Recorder

_log = logging.getLogger("simmaster")


@dataclass
class RunLoop:
    """Starts the master, applies the stopping rules, and ends every run the same way however it ends."""

    config: Config
    engine: Engine
    recorder: Recorder

    def run(self) -> dict[str, Any]:
        """Give the summary, or raise what ended the run once it has been saved."""
        try:
            if not self.recorder.is_resumed:
                self.recorder.checkpointer.save_now()
            if (reason := self.engine.start(self._rule_met())) is None:  # A resumed run may have finished already.
                self._await_first_step()
                reason = self._await_stop()
            self.engine.halt(reason)
            self.engine.check()
            self._refuse_empty_success(reason)
            self.recorder.end(with_callbacks=True)
            self._conclude()
            return self.recorder.summarise("finished", reason)
        except KeyboardInterrupt as interruption:
            self.engine.halt(interruption)
            self._abort("interrupted", interruption.signal.name if isinstance(interruption, Interrupted) else "SIGINT")
            raise
        except SystemExit as interruption:
            self.engine.halt(interruption)
            self._abort("interrupted", "SystemExit")
            raise
        except Exception as error:
            self.engine.halt(error)
            failure = self.engine.failure(error)
            self._abort("failed", "error", str(failure))
            raise failure from (error.__cause__ if isinstance(error, SimmasterError) else error)

    @property
    def _began(self) -> bool:
        return self.engine.setup.progress.began

    def _await_first_step(self) -> None:
        """The run's own simulators have time limits of their own, but outside ones may never come."""
        limit = math.inf if self.engine.launcher.names else self.config.run.seconds or math.inf
        deadline = time.monotonic() + limit
        while not self._began and self.engine.watch(TICK_SECONDS / 10) is None:
            if time.monotonic() >= deadline:
                raise RunError(f"no simulator came to {self.config.simulators.listen} within run.seconds ({limit:g}).")
        self.recorder.begin()

    def _await_stop(self) -> str:
        while True:
            stopped = self.engine.watch(TICK_SECONDS)
            self.recorder.tick()
            if reason := self._rule_met() or stopped:
                return reason

    def _rule_met(self) -> str | None:
        if self.recorder.requests.stopping:
            return "callback"
        if self.engine.setup.stats.reached:
            return "stop_at_return"
        if self.engine.finished:
            return "steps"
        return "seconds" if self.recorder.seconds_this_time >= (self.config.run.seconds or math.inf) else None

    def _refuse_empty_success(self, reason: str) -> None:
        """Fail a run whose steps or time have run out with nothing to show, because its environment does not work."""
        if reason not in ("steps", "seconds") or self.engine.master.ident is None:
            return
        failure = self.engine.supervisor.unsolved_failure if self.engine.supervisor else None
        if not self.recorder.has_stepped:
            cause = f", since {failure}" if failure else "."
            raise RunError(f"no step was completed within run.seconds ({self.config.run.seconds:g}){cause}")
        if failure and not self.engine.setup.stats.lead_totals[0]:
            raise RunError(f"run.{reason} ran out before any episode had ended, since {failure}")

    def _conclude(self) -> None:
        """Write the last checkpoint, and wait for its evaluation and any others that are owed."""
        self.recorder.checkpointer.save_now(evaluate=True, is_last=True)
        if not self.recorder.checkpointer.evaluating:
            return
        while self.recorder.checkpointer.evaluating:
            self.engine.signals.check()
            self.recorder.log_evaluations()
            time.sleep(TICK_SECONDS / 5)
        self.recorder.checkpointer.save_now()  # With the best score, and any restart, that those brought.

    def _abort(self, status: str, reason: str, error: str | None = None) -> None:
        """Save what can be saved. If the disk or the GPU refuses, the first cause is still the one to report."""
        if status == "interrupted":
            for stack in self.engine.watchdog.stuck():
                _log.warning("%s", stack)
        with suppress(Exception):
            self.recorder.end(with_callbacks=False)
        try:
            if self.recorder.checkpointer.worth_saving or (status == "interrupted" and self.recorder.has_stepped):
                self.recorder.checkpointer.save_now(is_last=True)
            elif self.recorder.has_stepped:
                _log.warning("the run has made no update since it resumed, so its new steps are not saved.")
        except Exception as refusal:
            cause = refusal.strerror if isinstance(refusal, OSError) else refusal
            message = "the last checkpoint could not be written (%s), so a resume will go back to the one before."
            _log.warning(message, cause)
        with suppress(OSError):
            self.recorder.summarise(status, reason, error)


@dataclass
class Follower:
    """It stands where rank 0 has a `RunLoop`."""

    engine: Engine
    sync: RankSync
    folder: Path

    def run(self) -> dict[str, Any]:
        """Give what this rank knows of the summary, or raise what ended the run."""
        try:
            reason = self.engine.start(None)
            while reason is None:
                reason = self.engine.watch(TICK_SECONDS)
            self.engine.halt(reason)
            self.engine.check()
        except Exception as error:
            self.engine.halt(failure := self.engine.failure(error))
            raise failure from (error.__cause__ if isinstance(error, SimmasterError) else error)
        except BaseException as interruption:
            self.engine.halt(interruption)
            raise
        setup, heard = self.engine.setup, self.sync.everyones
        return {
            "status": "finished",
            "stop_reason": reason,
            "run_dir": str(self.folder),
            "steps": setup.progress.steps,
            "return_mean": heard[0]["return_mean"] if heard else setup.stats.mean(setup.mapping.lead),
            "weights_sha256": self.sync.digest(),
            "ranks": self.sync.summary(),
        }
