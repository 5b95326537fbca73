"""Keeping simulators going: noticing each failure, and replacing the process."""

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

_STEPS_OF_A_LONG_LIFE = 10_000


class SupervisedMaster(Protocol):
    """The simulators' master, in this process or on another machine."""

    def statuses(self, names: Iterable[str]) -> Mapping[str, SimulatorStatus]:
        """What it has heard of these."""

    def dismiss(self, name: str, incarnation: int) -> None:
        """Tell it that this one has ended."""


class _Life(NamedTuple):
    """One incarnation of a simulator."""

    incarnation: int
    startup: Countdown


class _Death(NamedTuple):
    """How far one incarnation got, and what ended it."""

    cause: str
    steps: int
    episodes: int
    was_killed: bool = False

    @property
    def is_premature(self) -> bool:
        """Whether it came before any episode's end, and too soon for a task whose episodes have none."""
        return not self.episodes and self.steps < _STEPS_OF_A_LONG_LIFE

    def repeats(self, earlier: "_Death") -> bool:
        """Whether it is the same premature failure at about the same step, so that no episode will ever get past it."""
        is_alike = re.sub(r"\d+", "", self.cause) == re.sub(r"\d+", "", earlier.cause)
        return self.is_premature and is_alike and abs(self.steps - earlier.steps) <= max(2, 0.05 * self.steps)


class Supervisor:
    """Restarts a fleet's failed simulators. The master goes on serving the others whatever this waits for."""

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
        self._lives = {name: _Life(0, Countdown(self._startup_seconds)) for name in launcher.names}
        self._due: dict[str, tuple[float, int]] = {}  # When each of the others starts again, and as which incarnation.
        self._deaths: dict[str, _Death] = {}  # Each one's latest, until a successor gets further.
        self._have_worked: set[str] = set()

    @property
    def unsolved_failure(self) -> str | None:
        """A premature failure of the environment's own making that no restart has got past, if there is one."""
        for name, death in self._deaths.items():
            if death.is_premature and not death.was_killed:
                return f"simulator {name} failed: {death.cause}"
        return None

    def tick(self, check: Callable[[], None]) -> None:
        """Deal with any failures. `check` comes first, and may raise: a scheduler signals a whole job at once."""
        failures = self._launcher.failures()  # Before the master is asked: if that has gone, they are not their fault.
        answers = self._master.statuses(self._lives)
        heard = {n: answers[n] for n, life in self._lives.items() if n in answers and answers[n][0] == life.incarnation}
        for name in [name for name in self._lives if name not in failures]:
            if silence := self._silence(name, heard.get(name)):
                failures[name] = Failure(f"{silence}. It is here:\n{self._launcher.stack(name)}")
        for name, status in heard.items():
            if status.steps >= self._segment_steps:
                self._have_worked.add(name)
            if name in self._deaths and status.steps > 1.1 * self._deaths[name].steps + 2:
                del self._deaths[name]
        check()
        for name, (cause, is_fatal, was_killed) in failures.items():
            if is_fatal:
                raise FatalError(f"simulator {name} failed: {cause}")
            self._master.dismiss(name, incarnation := self._lives.pop(name).incarnation)
            last = heard.get(name, SimulatorStatus(incarnation, 0))
            self._plan_restart(name, incarnation, _Death(cause, last.steps, last.episodes, was_killed))
        self._launcher.stop(failures)
        for name, (when, incarnation) in list(self._due.items()):
            if when <= time.monotonic():
                self._restart(name, incarnation)

    def _silence(self, name: str, heard: SimulatorStatus | None) -> str | None:
        if heard is not None:
            return heard.lost and f"{heard.lost} (simulators.timeout_seconds)"
        if not self._launcher.is_queued(name) and self._lives[name].startup.expired():
            return f"it did not start within simulators.startup_seconds ({self._startup_seconds:g})"
        return None

    def _plan_restart(self, name: str, incarnation: int, death: _Death) -> None:
        got_going, earlier = death.steps >= self._segment_steps, self._deaths.get(name)
        made_progress = got_going and not (earlier and death.repeats(earlier))
        self._deaths[name] = death
        may_be_outage = not got_going and name in self._have_worked
        pause = self._restarts.allow(f"simulator {name}", death.cause, made_progress, may_be_outage)
        self._due[name] = time.monotonic() + pause, incarnation + 1

    def _restart(self, name: str, incarnation: int) -> None:
        try:
            self._launcher.start(name, incarnation)
        except OSError as error:  # The machine may be short of memory or processes only for a moment.
            self._plan_restart(name, incarnation, _Death(f"it could not be started: {error.strerror}", 0, 0))
        else:
            del self._due[name]
            self._lives[name] = _Life(incarnation, Countdown(self._startup_seconds))
