"""Watching a run from its first step to its end, on the caller's thread."""

import math
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from simmaster.config.schema import Config
from simmaster.errors import ConfigError, Interrupted, RunError, SimmasterError, explain
from simmaster.runtime.callbacks import CallbackFailure
from simmaster.runtime.fleet import Fleet, SimulatorFailure
from simmaster.runtime.meter import Meter
from simmaster.runtime.recorder import Recorder
from simmaster.runtime.signals import Signals
from simmaster.training.master import TrainingMaster
from simmaster.training.setup import DEFAULT_POLICY, Setup

_TICK_SECONDS = 0.05


@dataclass
class Supervisor:
    """Starts the master, applies the stopping rules, and ends every run the same way however it ends."""

    config: Config
    setup: Setup
    master: TrainingMaster
    fleet: Fleet
    recorder: Recorder
    signals: Signals

    def __post_init__(self) -> None:
        self._starting = list(self.fleet.names)
        self._lost: deque[tuple[str, str]] = deque()
        self.master._is_supervised = self._claim

    def run(self) -> dict[str, Any]:
        """Give the summary, or raise what ended the run once it has been saved."""
        try:
            self.recorder.archivist.save_now()
            self._launched = time.monotonic()
            self.master.start()
            self._await_first_simulator()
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

    def _await_first_simulator(self) -> None:
        limit = math.inf if self.fleet.names else self.config.run.seconds or math.inf  # Outside ones may never come.
        while not self.master.clients and self.master.is_alive():
            if time.monotonic() - self._launched >= limit:
                raise RunError(f"no simulator came to {self.config.simulators.listen} within run.seconds ({limit:g}).")
            self._watch(_TICK_SECONDS / 10)
        self.recorder.begin(Meter(self.setup.trainers[DEFAULT_POLICY], self.setup.scoreboard, self.master))

    def _await_stop(self) -> str:
        limit = self.config.run.seconds
        while True:
            self._watch(_TICK_SECONDS)
            self.recorder.tick()
            stopped = not self.master.is_alive()
            if self.recorder.requests.stopping:
                return "callback"
            if self.setup.scoreboard.reached:
                return "stop_at_return"
            if all(trainer.finished for trainer in self.setup.trainers.values()):
                return "steps"
            if limit is not None and self.recorder.seconds >= limit:
                return "seconds"
            if stopped:
                return "stopped"

    def _conclude(self) -> None:
        """Write the last checkpoint, and wait for its evaluation and any others that are owed."""
        self.recorder.archivist.save_now(evaluate=True)
        while self.recorder.archivist.evaluating:
            self.signals.check()
            self.recorder.log_evaluations()
            time.sleep(_TICK_SECONDS / 5)

    def _watch(self, seconds: float) -> None:
        """Let the simulators work, then raise whatever has gone wrong."""
        self.signals.check()
        try:
            self.fleet.work(seconds)
        except SimulatorFailure:
            self.signals.check()  # A scheduler signals every process of a job at once.
            raise
        self._raise_thread_errors()
        for name, reason in list(self._lost):
            where = self.fleet.whereabouts(name)
            raise SimulatorFailure(
                f"simulator {name} failed: {reason} (simulators.timeout_seconds). It is here:\n{where}"
            )
        limit = self.config.simulators.startup_seconds
        self._starting = [name for name in self._starting if name.encode() not in self.master._exchange.table.peers]
        if self._starting and self.config.simulators.processes != 0 and time.monotonic() - self._launched > limit:
            raise SimulatorFailure(
                f"simulator {self._starting[0]} did not start within simulators.startup_seconds ({limit:g}). "
                f"It is here:\n{self.fleet.whereabouts(self._starting[0])}"
            )

    def _claim(self, identity: bytes, reason: str) -> bool:
        """Called by the master when it loses a simulator. Outside ones may come and go, but ours may not."""
        if ours := (name := identity.decode(errors="replace")) in self.fleet.names:
            self._lost.append((name, reason))
        return ours

    def _raise_thread_errors(self) -> None:
        for error in self._thread_errors():
            raise error if isinstance(error, Exception) else RunError(explain(error))

    def _thread_errors(self) -> list[BaseException]:
        errors = (self.master.error, *(trainer.learning.error for trainer in self.setup.trainers.values()))
        return [error for error in errors if error is not None]

    def _halt(self) -> None:
        self.master.stop()
        if self.master.ident is not None:
            threading.Thread.join(self.master)  # Its own `join` would raise its error.

    def _failure(self, error: Exception) -> SimmasterError:
        began = any(trainer.pacing.steps or trainer.pacing.in_flight for trainer in self.setup.trainers.values())
        if isinstance(error, CallbackFailure):
            return error
        if isinstance(error, SimmasterError) and not began:
            return ConfigError(str(error))
        if isinstance(error, OSError) and error not in self._thread_errors():
            return RunError(f"cannot write to the run folder: {error.strerror}.")
        if isinstance(error, SimmasterError) or error not in self._thread_errors():
            return RunError(explain(error))
        return RunError(f"the {'master' if error is self.master.error else 'learner'} failed:\n{explain(error)}")

    def _abort(self, status: str, reason: str, error: str | None = None) -> None:
        """Save what can be saved. If the disk or the GPU refuses, the first cause is still the one to report."""
        self._halt()
        with suppress(Exception):
            self.recorder.end(with_callbacks=False)
        with suppress(Exception):
            self.recorder.archivist.save_now()
        with suppress(OSError):
            self.recorder.summarise(status, reason, error)
