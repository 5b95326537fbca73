"""Watching a run from its first step to its end, on the caller's thread."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from simmaster.config.schema import Config
from simmaster.errors import ConfigError, Interrupted, RunError, SimmasterError, explain
from simmaster.runtime.callbacks import CallbackFailure
from simmaster.runtime.fleet import Fleet
from simmaster.runtime.keeper import Keeper
from simmaster.runtime.recorder import Recorder
from simmaster.runtime.signals import Signals
from simmaster.runtime.watchdog import Watchdog
from simmaster.training.master import TrainingMaster
from simmaster.training.setup import Setup

_TICK_SECONDS = 0.05
_PARTING_SECONDS = 10.0  # A scheduler's SIGKILL follows its SIGTERM after about 30 s.
_log = logging.getLogger("simmaster")


@dataclass
class Supervisor:
    """Starts the master, applies the stopping rules, and ends every run the same way however it ends."""

    config: Config
    setup: Setup
    master: TrainingMaster
    fleet: Fleet
    keeper: Keeper | None
    watchdog: Watchdog
    recorder: Recorder
    signals: Signals

    def __post_init__(self) -> None:
        self.watchdog.watch(self.master, "master", lambda: self.master._exchange.last_tick)
        for trainer in self.setup.dispatcher.trainers.values():
            self.watchdog.watch(trainer.learning, "learner", trainer.learning.progress)

    def run(self) -> dict[str, Any]:
        """Give the summary, or raise what ended the run once it has been saved."""
        try:
            self.recorder.archivist.save_now()
            if (reason := self._rule_met()) is None:  # A resumed run may have finished already.
                self.master.start()
                self._await_first_step()
                reason = self._await_stop()
            self._halt()
            self._raise_thread_errors()
            self.recorder.end(with_callbacks=True)
            self._conclude()
            return self.recorder.summarise("finished", reason)
        except KeyboardInterrupt as interruption:
            self._abort("interrupted", interruption.signal.name if isinstance(interruption, Interrupted) else "SIGINT")
            raise
        except SystemExit:
            self._abort("interrupted", "SystemExit")
            raise
        except Exception as error:
            self._halt()
            failure = self._failure(error)
            self._abort("failed", "error", str(failure))
            raise failure from (error.__cause__ if isinstance(error, SimmasterError) else error)

    @property
    def _began(self) -> bool:
        return self.setup.dispatcher.began

    def _await_first_step(self) -> None:
        limit = math.inf if self.fleet.names else self.config.run.seconds or math.inf  # Outside ones may never come.
        deadline = time.monotonic() + limit
        while not self._began and self.master.is_alive():
            if time.monotonic() >= deadline:
                raise RunError(f"no simulator came to {self.config.simulators.listen} within run.seconds ({limit:g}).")
            self._watch(_TICK_SECONDS / 10)
        self.recorder.begin(self.master)

    def _await_stop(self) -> str:
        while True:
            self._watch(_TICK_SECONDS)
            self.recorder.tick()
            stopped = not self.master.is_alive()
            if reason := self._rule_met() or stopped * "stopped":
                return reason

    def _rule_met(self) -> str | None:
        if self.recorder.requests.stopping:
            return "callback"
        if self.setup.scoreboard.reached:
            return "stop_at_return"
        if self.setup.dispatcher.finished:
            return "steps"
        return "seconds" if self.recorder.seconds_this_time >= (self.config.run.seconds or math.inf) else None

    def _conclude(self) -> None:
        """Write the last checkpoint, and wait for its evaluation and any others that are owed."""
        self.recorder.archivist.save_now(evaluate=True)
        if not self.recorder.archivist.evaluating:
            return
        while self.recorder.archivist.evaluating:
            self.signals.check()
            self.recorder.log_evaluations()
            time.sleep(_TICK_SECONDS / 5)
        self.recorder.archivist.save_now()  # With the best score, and any restart, that those brought.

    def _watch(self, seconds: float) -> None:
        """Let the simulators work, then deal with whatever has gone wrong."""
        self.signals.check()
        self.fleet.work(seconds)
        self._raise_thread_errors()
        if self.keeper is not None:
            self.keeper.tick(self.signals.check)

    def _raise_thread_errors(self) -> None:
        for error in self._thread_errors():
            raise error if isinstance(error, Exception) else RunError(explain(error))
        for stack in self.watchdog.stuck():
            raise RunError(stack)

    def _thread_errors(self) -> list[BaseException]:
        errors = (self.master.error, *(trainer.learning.error for trainer in self.setup.dispatcher.trainers.values()))
        return [error for error in errors if error is not None]

    def _halt(self) -> None:
        self.master.stop()
        self.watchdog.wait(self.master)
        for trainer in self.setup.dispatcher.trainers.values():
            if self.master.is_alive():  # It is stuck, and cannot do this itself.
                trainer.learning.stop()
            self.watchdog.wait(trainer.learning)

    def _failure(self, error: Exception) -> SimmasterError:
        if isinstance(error, CallbackFailure):
            return error
        if isinstance(error, SimmasterError) and not self._began:
            return ConfigError(str(error))
        if isinstance(error, OSError) and error not in self._thread_errors():
            return RunError(f"cannot write to the run folder: {error.strerror}.")
        failed = [name for name, trainer in self.setup.dispatcher.trainers.items() if trainer.learning.error is error]
        if failed and len(self.setup.learners) > 1:
            return RunError(f"the learner of the policy {failed[0]} failed:\n{explain(error)}")
        if isinstance(error, SimmasterError) or error not in self._thread_errors():
            return RunError(explain(error))
        return RunError(f"the {'master' if error is self.master.error else 'learner'} failed:\n{explain(error)}")

    def _abort(self, status: str, reason: str, error: str | None = None) -> None:
        """Save what can be saved. If the disk or the GPU refuses, the first cause is still the one to report."""
        if status == "interrupted":
            self.watchdog.shorten(_PARTING_SECONDS)
        self._halt()
        if status == "interrupted":
            for stack in self.watchdog.stuck():
                _log.warning("%s", stack)
        with suppress(Exception):
            self.recorder.end(with_callbacks=False)
        try:
            if status == "interrupted" or self.recorder.archivist.worth_saving:
                self.recorder.archivist.save_now()
            elif self._began:
                _log.warning("the run has made no update since it resumed, so its new steps are not saved.")
        except Exception as refusal:
            cause = refusal.strerror if isinstance(refusal, OSError) else refusal
            message = "the last checkpoint could not be written (%s), so a resume will go back to the one before."
            _log.warning(message, cause)
        with suppress(OSError):
            self.recorder.summarise(status, reason, error)
