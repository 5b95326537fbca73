"""Choosing the number of processes for `simulators.processes: auto`, from the environment's timing.

Nothing here reads a clock or the machine. Each number of processes gets a predicted throughput, and the best one wins.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from simmaster.envs.timing import StepTime, Timing
from simmaster.report.text import brief_time

_RAM_SHARE = 1 / 3  # Of what is free. The rest is for the environments, the stored steps and the learner.
_TIME_SHARE = 1 / 4  # Of `simulators.startup_seconds`.


class Overheads(NamedTuple):
    """What a run spends apart from its environments. These are round figures for a small MLP on a recent CPU."""

    group_seconds: float = 60e-6
    """A simulator's CPU time for each step of a group."""
    message_seconds: float = 140e-6
    """The master's CPU time for each step of a group."""
    row_seconds: float = 3e-6
    """The master's CPU time for each environment in it."""
    learning_seconds: float = 50e-6
    """The learner's CPU time for each step of an environment. It errs high, as one environment timed alone does."""
    start_seconds: float = 0.0
    """The CPU time of starting a simulator, beyond that of starting the probe."""
    process_bytes: int = 0
    """A simulator's RAM, beyond the probe's."""


class Machine(NamedTuple):
    """What a set of simulators may use."""

    cores: int
    free_bytes: float
    spare_processes: int
    has_master: bool = True
    """Whether the master and the learner need these cores too."""


class Choice(NamedTuple):
    """A number of processes, and the reason for it as a phrase that can follow "3 processes, "."""

    processes: int
    reason: str


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The environments to find processes for, and the run's limits on them."""

    count: int
    groups: int | Literal["auto"] = "auto"
    timing: Timing
    overheads: Overheads
    steps: float = math.inf
    timeout_seconds: float
    startup_seconds: float

    @property
    def most_groups(self) -> int:
        return self.count if self.groups == "auto" else self.groups


def choose_processes(work: Workload, machine: Machine, untimed: int) -> Choice:
    """Return the fewest processes that give the highest predicted throughput, within the limits.

    `untimed` is the number that would be used without a timing. The limits only stop a choice from going beyond it.
    """
    limits = _limits(work, machine)
    tightest = min(limits, key=limits.__getitem__)
    most = int(min(work.most_groups, max(untimed, limits[tightest])))
    # A process builds its environments one after another, and has a limited time for them all.
    builders = work.most_groups * work.timing.build_seconds / (_TIME_SHARE * work.startup_seconds)
    fewest = max(1, min(untimed, math.ceil(builders)))

    def rate(processes: int) -> float:
        return predicted_rate(work, machine, processes)

    best = max(range(fewest, most + 1), key=rate)
    if best == work.most_groups:
        why = f"one for each {'environment' if best == work.count else 'group'}"
    elif best == most and rate(best + 1) > rate(best):
        why = tightest
    elif best == fewest > 1 and rate(best - 1) > rate(best):
        why = "since the environments are slow to build"
    else:
        why = "enough to fill the cores" if best >= machine.cores else "since more would be no faster"
    return Choice(best, why)


def predicted_rate(work: Workload, machine: Machine, processes: int) -> float:
    """Predict the steps a second as the least of what the processes, the one master and the cores can each do."""
    step, overheads = work.timing.step, work.overheads
    groups = min(work.count, 2 * processes) if work.groups == "auto" else work.groups
    messages = groups / work.count  # This and the times below are for one step of one environment.
    simulating = step.computing + messages * overheads.group_seconds
    answering = overheads.row_seconds + messages * overheads.message_seconds
    idle = step.waiting + (answering if groups < 2 * processes else 0)  # A lone group has none to step meanwhile.
    on_cores = simulating + (answering + overheads.learning_seconds if machine.has_master else 0)
    return 1 / max((simulating + idle) / processes, answering, on_cores / machine.cores)


def _limits(work: Workload, machine: Machine) -> dict[str, float]:
    """Return the most processes that each limit allows, by the phrase that names it."""
    timing, overheads = work.timing, work.overheads
    step_seconds = max(1e-9, timing.step.seconds)
    start_seconds = timing.start_seconds + overheads.start_seconds
    process_bytes = timing.process_bytes + overheads.process_bytes
    return {
        "the most for a vector environment": 0 if timing.is_resizable_vector else math.inf,
        "the most that the RAM allows": _RAM_SHARE * machine.free_bytes / process_bytes,
        "the most that the system allows": machine.spare_processes,
        "the most that start in good time": _TIME_SHARE * work.startup_seconds * machine.cores / start_seconds,
        "the most worth starting for so short a run": work.steps * step_seconds / start_seconds,
        # They may all be waiting for one server, which answers them in turn.
        "the most that simulators.timeout_seconds allows": work.timeout_seconds / (2 * step_seconds),
    }


def describe_step(step: StepTime) -> str:
    """Return a phrase for the display, such as "a step computes for 14 µs"."""
    if step.is_cut_short:
        return f"a step is slow, and mostly {'waits' if step.waiting > step.computing else 'computes'}"
    waits = f"waits for {brief_time(step.waiting)} and " if step.waiting else ""
    return f"a step {waits}computes for {brief_time(step.computing)}"
