"""`TimedProbe`: building one environment, and timing a few random steps to see whether they compute or wait."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil

from simmaster.envs.building import ProbeResult, build_group, probe_group
from simmaster.envs.group import Experiment
from simmaster.envs.multiagent.group import GamesGroup
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.envs.random_play import RandomPlay, random_action
from simmaster.launch.usage import Usage

FIRST_STEP_SECONDS, PATIENCE_SECONDS = 5.0, 1.0
"""The first step, and then the timing of the others, are interrupted after this long, even in the middle of a step."""
_STEPS, _SHORTEST_SECONDS, _LONGEST_SECONDS = 4, 0.05, 0.25
_NOISE = 0.25  # A wait that is a smaller share than this of the computing may be an error of measurement.


class StepTime(NamedTuple):
    """The seconds of one environment's step, as they would be with a core to itself."""

    computing: float
    """CPU time, in all its threads and child processes."""
    waiting: float = 0.0
    """The rest, as for a server, a device or a sleep."""
    is_cut_short: bool = False
    """Whether the step was interrupted, and so takes longer than this."""

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting


class Timing(NamedTuple):
    """What one environment was measured to cost, and a process that holds it."""

    step: StepTime
    build_seconds: float
    """The wall time of building it."""
    start_seconds: float
    """The CPU time of starting a process, importing its code and building it."""
    process_bytes: int
    """The RAM which that process shares with no other."""
    is_resizable_vector: bool = False
    """Whether it was a vector environment of one copy. Many copies may then step as quickly as one."""


class _OutOfPatience(BaseException):
    """Interrupts a slow step. It is no `Exception`, so that the environment does not catch it."""


class TimedProbe:
    """Builds one environment for its spaces, resets it and times it, in three calls with time limits of their own.

    It needs the main thread of a process that does nothing else. A failure in `reset` or `time_steps` only leaves the
    environment untimed: the simulators will meet it too, and they are supervised.
    """

    def __init__(self, open_experiment: Callable[[], AbstractContextManager[Experiment]]) -> None:
        self._open_experiment, self._resources = open_experiment, ExitStack()
        self._cpu_at_pulse = 0.0

    def build(self) -> ProbeResult:
        experiment = replace(self._resources.enter_context(self._open_experiment()), mode="probe")
        began = time.perf_counter()
        self._group = self._resources.enter_context(closing(build_group(experiment, [0], 0, self._pulse)))
        self._build_seconds, self._start_seconds = time.perf_counter() - began, time.process_time()
        return probe_group(self._group)

    def reset(self, mapping: PolicyMapping) -> bool:
        """Start an episode, and return whether that worked."""
        with suppress(Exception):
            if isinstance(self._group, GamesGroup):
                self._group.set_mapping(mapping)
            rng = np.random.default_rng(0)
            self._players = {role: RandomPlay(spaces, rng) for role, spaces in mapping.roles.items()}
            self._latest = self._group.reset()
            return True
        return False

    def time_steps(self) -> Timing | None:
        """Take a few random legal actions, and return what they cost, or None if the environment fails."""
        with suppress(Exception):
            # A first step may connect, load or compile, so it counts only if no more can be timed.
            step = self._play(1, 0, FIRST_STEP_SECONDS)
            if not step.is_cut_short:
                later = self._play(_STEPS, _SHORTEST_SECONDS, PATIENCE_SECONDS)
                step = step if later.is_cut_short else later
            memory, is_resizable = psutil.Process().memory_info(), self._group.is_vector and not self._group.fixed_size
            own_bytes = memory.rss - getattr(memory, "shared", 0)
            return Timing(step, self._build_seconds, self._start_seconds, own_bytes, is_resizable)
        return None

    def close(self) -> None:
        self._resources.close()

    def _play(self, steps: int, seconds: float, patience: float) -> StepTime:
        """Play for at least that many steps and seconds, or fewer steps if they are slow, and return the mean step."""
        taken, computing, is_cut_short = 0, 0.0, False
        before = Usage.now()
        try:
            with _interrupted_after(patience):
                while True:
                    computing += self._take_step()
                    taken, elapsed = taken + 1, time.perf_counter() - before.wall_seconds
                    if elapsed > (seconds if taken >= steps else _LONGEST_SECONDS):
                        break
        except _OutOfPatience:
            is_cut_short = True
        used = Usage.now().since(before)
        computing = used.descendants_seconds + (used.own_seconds if is_cut_short else computing)
        waiting = used.waiting_seconds if used.waiting_seconds > _NOISE * used.cpu_seconds else 0.0
        copies = max(1, taken) * self._group.size
        return StepTime(computing / copies, waiting / copies, is_cut_short)

    def _take_step(self) -> float:
        """Step once, and return the CPU time up to the environment's last pulse.

        The checks that follow are made once for a whole group, and can take longer than a quick environment's step.
        """
        action = random_action(self._players, self._latest)
        began = self._cpu_at_pulse = time.process_time()
        self._latest = self._group.step(action)
        return self._cpu_at_pulse - began

    def _pulse(self) -> None:
        self._cpu_at_pulse = time.process_time()


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _OutOfPatience

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
