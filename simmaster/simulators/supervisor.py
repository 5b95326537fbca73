"""`Supervisor`: detecting simulators that crash or go silent, and restarting them as `launch.restarts` allows."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from simmaster.config.schema import SimulatorsConfig
from simmaster.errors import FatalError
from simmaster.launch.countdown import Countdown
from simmaster.launch.restarts import Restarts
from simmaster.simulators.launcher import Failure, RestartingLauncher
from simmaster.wire.remote_messages import SimulatorStatus

_MANY_STEPS = 10_000


class SupervisedMaster(Protocol):
    """What a `Supervisor` needs from the master, which may be in this process or on another machine."""

    def statuses(self, names: Iterable[str]) -> Mapping[str, SimulatorStatus]:
        """Return each named simulator's step and episode counts, and whether the master has lost contact with it."""

    def dismiss(self, name: str, incarnation: int, was_killed: bool) -> None:
        """Tell the master that a simulator has ended, and whether that was by SIGKILL."""


class _Running(NamedTuple):
    incarnation: int
    startup: Countdown


class _Crash(NamedTuple):
    """Why a simulator process ended, and how many steps and episodes it had played since it started."""

    cause: str
    steps: int
    episodes: int
    was_killed: bool = False

    @property
    def is_premature(self) -> bool:
        """Whether it crashed before finishing an episode, and within `_MANY_STEPS` (some tasks never end one)."""
        return not self.episodes and self.steps < _MANY_STEPS

    def repeats(self, earlier: "_Crash") -> bool:
        """Whether this first-episode crash has `earlier`'s error at about the same step, so restarts will not help."""
        is_alike = re.sub(r"\d+", "", self.cause) == re.sub(r"\d+", "", earlier.cause)
        return self.is_premature and is_alike and abs(self.steps - earlier.steps) <= max(2, 0.05 * self.steps)


class Supervisor:
    """Restarts a launcher's failed simulators. The master serves the others meanwhile."""

    def __init__(
        self,
        launcher: RestartingLauncher,
        master: SupervisedMaster,
        settings: SimulatorsConfig,
        segment_steps: int,
        restarts: Restarts,
    ) -> None:
        self._launcher, self._master, self._restarts = launcher, master, restarts
        self._startup_seconds, self._segment_steps = settings.startup_seconds, segment_steps
        self._alive = {name: _Running(0, Countdown(self._startup_seconds)) for name in launcher.names}
        self._due: dict[str, tuple[float, int]] = {}  # The time and the incarnation of each planned restart.
        self._crashes: dict[str, _Crash] = {}  # The latest by simulator, until a restart gets further.
        self._have_worked: set[str] = set()

    @property
    def unsolved_failure(self) -> str | None:
        """The error of a simulator that crashed in its first episode, not by SIGKILL, and has got no further since."""
        for name, crash in self._crashes.items():
            if crash.is_premature and not crash.was_killed:
                return f"simulator {name} failed: {crash.cause}"
        return None

    def tick(self, check: Callable[[], None]) -> None:
        """Find failed simulators, and restart those that are due. `check` may raise first, if the run is ending."""
        failures = self._launcher.failures()  # First: if the master has gone, these are not the simulators' fault.
        answers = self._master.statuses(self._alive)
        heard = {n: s for n, s in answers.items() if n in self._alive and s.incarnation == self._alive[n].incarnation}
        for name in [name for name in self._alive if name not in failures]:
            if silence := self._why_silent(name, heard.get(name)):
                failures[name] = Failure(f"{silence}. It is here:\n{self._launcher.stack(name)}")
        for name, status in heard.items():
            if status.steps >= self._segment_steps:
                self._have_worked.add(name)
            if name in self._crashes and status.steps > 1.1 * self._crashes[name].steps + 2:
                del self._crashes[name]
        check()
        for name, (cause, is_fatal, was_killed) in failures.items():
            if is_fatal:
                raise FatalError(f"simulator {name} failed: {cause}")
            self._master.dismiss(name, incarnation := self._alive.pop(name).incarnation, was_killed)
            last = heard.get(name, SimulatorStatus(incarnation, 0))
            self._plan_restart(name, incarnation, _Crash(cause, last.steps, last.episodes, was_killed))
        self._launcher.stop(failures)
        for name, (when, incarnation) in list(self._due.items()):
            if when <= time.monotonic():
                self._restart(name, incarnation)

    def _why_silent(self, name: str, heard: SimulatorStatus | None) -> str | None:
        if heard is not None:
            return f"{heard.lost} (simulators.timeout_seconds)" if heard.lost else None
        if not self._launcher.is_queued(name) and self._alive[name].startup.expired():
            return f"it did not start within simulators.startup_seconds ({self._startup_seconds:g})"
        return None

    def _plan_restart(self, name: str, incarnation: int, crash: _Crash) -> None:
        got_going, earlier = crash.steps >= self._segment_steps, self._crashes.get(name)
        made_progress = got_going and not (earlier and crash.repeats(earlier))
        self._crashes[name] = crash
        may_be_outage = not got_going and name in self._have_worked
        pause = self._restarts.allow(f"simulator {name}", crash.cause, made_progress, may_be_outage)
        self._due[name] = time.monotonic() + pause, incarnation + 1

    def _restart(self, name: str, incarnation: int) -> None:
        try:
            self._launcher.start(name, incarnation)
        except OSError as error:  # The machine may be short of RAM or processes only for a moment.
            self._plan_restart(name, incarnation, _Crash(f"it could not be started: {error.strerror}", 0, 0))
        else:
            del self._due[name]
            self._alive[name] = _Running(incarnation, Countdown(self._startup_seconds))
