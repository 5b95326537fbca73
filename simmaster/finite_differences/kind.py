"""How finite-difference workers differ from ordinary simulators."""

from simmaster.config.schema import Config
from simmaster.envs.group import Experiment
from simmaster.simulators.kind import Program, SimulatorKind
from simmaster.simulators.launcher import Groups


class WorkerKind(SimulatorKind):
    """A worker holds the policy and plays whole episodes, so its master has little to do."""

    noun = "worker"
    master_cores = 0
    sends_observations = False
    needs_policy = True
    stays_warm = True

    def program(self, config: Config, experiment: Experiment) -> Program:
        from simmaster.finite_differences.worker import Worker, WorkerPlan, work  # Placement must not import torch.

        return Program(Worker, work, WorkerPlan.of(config, experiment))

    def regroup(self, groups: Groups) -> Groups:
        """Merge the groups into one, since a worker has no wait for actions to hide."""
        return [[number for group in groups for number in group]]
