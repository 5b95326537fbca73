"""`WorkerKind`: tells launchers how to place and start finite-difference workers, which run the policy themselves."""

from simmaster.config.schema import Config
from simmaster.envs.group import Experiment
from simmaster.finite_differences.keys import FiniteDifferencesConfig
from simmaster.simulators.kind import Program, SimulatorKind
from simmaster.simulators.launcher import Groups
from simmaster.simulators.sizing import Overheads

_FORWARD_SECONDS = 300e-6
_TORCH_SECONDS, _TORCH_BYTES = 2.0, 200 << 20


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

    def overheads(self, config: Config) -> Overheads:
        """Return a worker's costs: it imports torch and runs the policy, and its steps cost the master nothing."""
        assert isinstance(config.algorithm, FiniteDifferencesConfig)
        table = 4 * config.algorithm.noise_table_size  # `algorithm.noise` may yet be set to `table`, for images.
        return Overheads(
            group_seconds=_FORWARD_SECONDS,
            message_seconds=0,
            row_seconds=0,
            learning_seconds=0,
            start_seconds=_TORCH_SECONDS,
            process_bytes=_TORCH_BYTES + table,
        )

    def regroup(self, groups: Groups) -> Groups:
        """Merge a process's groups into one. Several only hide the wait for actions, which a worker does not have."""
        return [[number for group in groups for number in group]]
