"""`Engine`: starting, health-checking and stopping this process's learners and whatever feeds them."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from simmaster.errors import ConfigError, RunError, SimmasterError, explain
from simmaster.learn.handle import LearnerHandle
from simmaster.runtime.callbacks import CallbackFailure
from simmaster.runtime.context import RunContext
from simmaster.runtime.ranks.sync import Ending, RankSync
from simmaster.runtime.watchdog import STUCK_SECONDS, Watchdog
from simmaster.training.driver import Driver
from simmaster.training.progress import Progress

_Result = TypeVar("_Result")
TICK_SECONDS = 0.05
_PARTING_SECONDS = 10.0  # A scheduler's SIGKILL follows its SIGTERM after about 30 s.


class Engine:
    """Runs the driver and the learners from the thread that called `train`.

    `learners` includes the frozen policies'. `timeout_seconds` is the master's limit on a simulator's silence.
    """

    def __init__(
        self,
        context: RunContext,
        learners: Mapping[str, LearnerHandle],
        progress: Progress,
        driver: Driver,
        timeout_seconds: float,
    ) -> None:
        self.learners, self.progress, self.driver = learners, progress, driver
        self._signals, self._steps_at_start = context.signals, progress.steps
        self.sync = RankSync(context, learners, progress, driver) if context.collectives else None
        self.watchdog = Watchdog(max(STUCK_SECONDS, timeout_seconds))
        if driver.master is not None:
            self.watchdog.watch(driver.master, "master", driver.heartbeat)
        for learner in progress.learning.values():
            self.watchdog.watch(learner.thread, "learner", learner.heartbeat)

    @property
    def has_stepped(self) -> bool:
        """Whether any environment step has been taken since the run was started or resumed."""
        return self.progress.steps > self._steps_at_start

    def rule_met(self) -> str | None:
        """Return the stopping rule that is met, `"stop_at_return"` or `"steps"` (all learned from), or else None."""
        if self.progress.stats.reached:
            return "stop_at_return"
        finished = self.sync.all_finished if self.sync and self.driver.has_started else self.progress.finished
        return "steps" if finished else None

    def start(self, reason: str | None) -> str | None:
        """Start the driver and return None; or, if rank 0 passes a `reason` to stop, only return that reason."""
        if (reason := self.sync.begin(reason) if self.sync else reason) is None:
            self.driver.start()
        return reason

    def watch(self, seconds: float) -> str | None:
        """Let simulators run for about `seconds`, then restart or raise on failures. Return any reason to stop."""
        self._signals.check()
        stopped = self.driver.work(seconds)
        self.check()
        self.driver.supervise(self._signals.check)
        if self.sync and (reason := self.sync.other_ranks_reason()):
            return reason
        return "stopped" if stopped else None

    def check(self) -> None:
        """Raise the error that has ended the master or a learner, or a `RunError` if one is stuck."""
        if errors := self._thread_errors():
            raise errors[0] if isinstance(errors[0], Exception) else RunError(explain(errors[0]))
        if stuck := next(self.watchdog.stuck(), None):
            raise RunError(stuck)

    @property
    def is_sound(self) -> bool:
        """Whether no thread has failed or is stuck, either of which may have left its work half done."""
        return not self._thread_errors() and not any(self.watchdog.stuck())

    def between_steps(self, call: Callable[[], _Result]) -> _Result | None:
        """Return `call()`, made on the master's thread, or here if that is not running. None if the master is stuck."""
        master, future = self.driver.master, Future[_Result]()
        if master is None or master is threading.current_thread():
            return call()

        def call_there() -> None:
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

        if master.is_alive():
            master.call_soon(call_there)
            self.watchdog.wait(master, future.done)
        if future.done():
            return future.result()
        return None if master.is_alive() else call()

    def halt(self, ending: Ending) -> None:
        """Stop acting and learning, and wait for them unless stuck. `ending` is the stop reason or exception."""
        if self.sync is not None and self.sync.ending is None:
            self.sync.ending = ending
        if isinstance(ending, KeyboardInterrupt | SystemExit):
            self.watchdog.shorten(_PARTING_SECONDS)
        self.driver.stop()
        if (master := self.driver.master) is not None:
            self.watchdog.wait(master)
        for learner in self.progress.learning.values():
            if master is not None and master.is_alive():  # It is stuck, and cannot do this itself.
                learner.stop()
            self.watchdog.wait(learner.thread)

    def failure(self, error: Exception) -> SimmasterError:
        """Turn an exception that ended the run into the error to show the user."""
        if isinstance(error, CallbackFailure):
            return error
        if isinstance(error, SimmasterError) and not self.progress.began:
            return ConfigError(str(error))
        if isinstance(error, OSError) and error not in self._thread_errors():
            return RunError(f"cannot write to the run folder: {error.strerror}.")
        failed = [name for name, learner in self.progress.learning.items() if learner.error is error]
        if failed and len(self.learners) > 1:
            return RunError(f"the learner of the policy {failed[0]} failed:\n{explain(error)}")
        if isinstance(error, SimmasterError) or error not in self._thread_errors():
            return RunError(explain(error))
        return RunError(f"the {'master' if error is self.driver.error else 'learner'} failed:\n{explain(error)}")

    def _thread_errors(self) -> list[BaseException]:
        errors = (self.driver.error, *(learner.error for learner in self.progress.learning.values()))
        return [error for error in errors if error is not None]
