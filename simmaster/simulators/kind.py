"""The kind of process that an algorithm needs to step its environments."""

from collections.abc import Callable
from typing import NamedTuple

from simmaster.config.registry import load
from simmaster.config.schema import Config
from simmaster.envs.group import Experiment
from simmaster.simulators.launcher import Groups, Stepper
from simmaster.simulators.loop import Simulator, simulate


class Program(NamedTuple):
    """What a launcher runs: a `stepper` on the caller's thread, or an `entry` point in a process. Both take `work`."""

    stepper: Callable[..., Stepper]
    entry: Callable[..., None]
    work: object


class SimulatorKind:
    """The ordinary simulator, which sends observations and waits for actions. An algorithm may name a subclass."""

    noun = "simulator"
    master_cores = 1
    """The cores that `simulators.processes: auto` leaves to the master and the learner."""
    sends_observations = True
    """Whether a group's observations must fit in one message."""
    needs_policy = False
    """Whether a remote host must be sent `policy:` and `algorithm:`, and have the code that they name."""
    stays_warm = False
    """Whether a remote host keeps its processes alive between masters, because they are slow to start."""

    def program(self, config: Config, experiment: Experiment) -> Program:
        return Program(Simulator, simulate, experiment)

    def regroup(self, groups: Groups) -> Groups:
        """Return the groups that one process should step, given those that were chosen for it automatically."""
        return groups


def simulator_kind(config: Config) -> SimulatorKind:
    kind: SimulatorKind = load(config.algorithm.simulator_reference)()
    return kind
