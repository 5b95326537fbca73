"""A run's moving parts, on any rank: starting them, watching them and bringing them to rest."""

from dataclasses import dataclass

from simmaster.errors import ConfigError, RunError, SimmasterError, explain
from simmaster.master.controls import Controls
from simmaster.runtime.callbacks import CallbackFailure
from simmaster.runtime.ranks.sync import Ending, RankSync
from simmaster.runtime.signals import Signals
from simmaster.runtime.watchdog import Watchdog
from simmaster.simulators.launcher import Launcher
from simmaster.simulators.supervisor import Supervisor
from simmaster.training.master import RunMaster
from simmaster.training.progress import Progress
from simmaster.training.setup import Setup

TICK_SECONDS = 0.05
_PARTING_SECONDS = 10.0  # A scheduler's SIGKILL follows its SIGTERM after about 30 s.


@dataclass
class Engine:
    """The master, the learners and the simulators, as the caller's thread drives them."""

    setup: Setup[Progress]
    master: RunMaster
    controls: Controls
    launcher: Launcher
    supervisor: Supervisor | None
    watchdog: Watchdog
    signals: Signals
    sync: RankSync | None

    def __post_init__(self) -> None:
        self.watchdog.watch(self.master, "master", lambda: self.controls.last_tick)
        for thread in self.setup.progress.learning.values():
            self.watchdog.watch(thread, "learner", thread.progress)

    @property
    def finished(self) -> bool:
        """Whether the run's steps have been taken and learned from."""
        if self.sync is None or self.master.ident is None:
            return self.setup.progress.finished
        return self.sync.all_finished

    def start(self, reason: str | None) -> str | None:
        """Start, unless there is a reason not to; rank 0's counts for all. Gives that reason."""
        if (reason := self.sync.begin(reason) if self.sync else reason) is None:
            self.master.start()
        return reason

    def watch(self, seconds: float) -> str | None:
        """Let the simulators work, and deal with whatever has gone wrong. Gives a reason, if a master has stopped."""
        self.signals.check()
        self.launcher.work(seconds)
        stopped = not self.master.is_alive()
        self.check()
        if self.supervisor is not None:
            self.supervisor.tick(self.signals.check)
        return (self.sync and self.sync.reason_abroad()) or ("stopped" if stopped else None)

    def check(self) -> None:
        """Raise what has ended a thread, or where one is stuck."""
        for error in self._thread_errors():
            raise error if isinstance(error, Exception) else RunError(explain(error))
        for stack in self.watchdog.stuck():
            raise RunError(stack)

    def halt(self, ending: Ending) -> None:
        """Stop the master and the learners, and wait for them unless they are stuck."""
        if self.sync is not None and self.sync.ending is None:
            self.sync.ending = ending
        if isinstance(ending, KeyboardInterrupt | SystemExit):
            self.watchdog.shorten(_PARTING_SECONDS)
        self.master.stop()
        self.watchdog.wait(self.master)
        for thread in self.setup.progress.learning.values():
            if self.master.is_alive():  # It is stuck, and cannot do this itself.
                thread.stop()
            self.watchdog.wait(thread)

    def failure(self, error: Exception) -> SimmasterError:
        """What to tell the user of an error."""
        if isinstance(error, CallbackFailure):
            return error
        if isinstance(error, SimmasterError) and not self.setup.progress.began:
            return ConfigError(str(error))
        if isinstance(error, OSError) and error not in self._thread_errors():
            return RunError(f"cannot write to the run folder: {error.strerror}.")
        failed = [name for name, thread in self.setup.progress.learning.items() if thread.error is error]
        if failed and len(self.setup.learners) > 1:
            return RunError(f"the learner of the policy {failed[0]} failed:\n{explain(error)}")
        if isinstance(error, SimmasterError) or error not in self._thread_errors():
            return RunError(explain(error))
        return RunError(f"the {'master' if error is self.master.error else 'learner'} failed:\n{explain(error)}")

    def _thread_errors(self) -> list[BaseException]:
        errors = (self.master.error, *(thread.error for thread in self.setup.progress.learning.values()))
        return [error for error in errors if error is not None]
