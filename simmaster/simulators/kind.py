"""`SimulatorKind`: how an algorithm selects its simulators, such as ordinary ones or finite-difference workers."""

from collections.abc import Callable
from typing import NamedTuple

from simmaster.config.registry import load
from simmaster.config.schema import Config
from simmaster.envs.group import Experiment
from simmaster.simulators.launcher import Groups, Stepper
from simmaster.simulators.loop import Simulator, simulate
from simmaster.simulators.sizing import Overheads


class Program(NamedTuple):
    """A simulator's code: a `stepper` class to run inline, or an `entry` function for a process. Both get `work`."""

    stepper: Callable[..., Stepper]
    entry: Callable[..., None]
    work: object


class SimulatorKind:
    """Describes the default simulator, which sends observations and awaits actions. An algorithm may subclass it."""

    noun = "simulator"
    master_cores = 1
    """The cores that `simulators.processes: auto` leaves to the master and the learner if it has no timing."""
    sends_observations = True
    """Whether a group's observations must fit in one message."""
    needs_policy = False
    """Whether a remote host must be sent `policy:` and `algorithm:`, and have the code that they name."""
    stays_warm = False
    """Whether a remote host keeps its processes alive between masters, because they are slow to start."""

    def program(self, config: Config, experiment: Experiment) -> Program:
        return Program(Simulator, simulate, experiment)

    def overheads(self, config: Config) -> Overheads:
        """Return what the run spends apart from its environments, for `simulators.processes: auto` to weigh."""
        return Overheads(learning_seconds=config.needs.learning_seconds)

    def regroup(self, groups: Groups) -> Groups:
        """Adjust one process's automatically chosen groups of environments. By default, return them unchanged."""
        return groups


def simulator_kind(config: Config) -> SimulatorKind:
    kind: SimulatorKind = load(config.needs.simulator_kind)()
    return kind
