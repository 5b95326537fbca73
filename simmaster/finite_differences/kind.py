"""`WorkerKind`: tells launchers how to place and start finite-difference workers, which run the policy themselves."""

from simmaster.config.schema import Config
from simmaster.envs.group import Experiment
from simmaster.simulators.kind import Program, SimulatorKind
from simmaster.simulators.launcher import Groups


class WorkerKind(SimulatorKind):
    """Describes finite-difference workers: each holds the policy and plays whole episodes without its master."""

    noun = "worker"
    master_cores = 0
    sends_observations = False
    needs_policy = True
    stays_warm = True

    def program(self, config: Config, experiment: Experiment) -> Program:
        from simmaster.finite_differences.worker import Worker, WorkerPlan, work  # Placement must not import torch.

        return Program(Worker, work, WorkerPlan.of(config, experiment))

    def regroup(self, groups: Groups) -> Groups:
        """Merge a process's groups into one. Several only hide the wait for actions, which a worker does not have."""
        return [[number for group in groups for number in group]]
