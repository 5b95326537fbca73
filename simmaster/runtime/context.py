"""`open_context`: the first stage of setting up a run (folder lock, user code, simulators), before torch is needed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from simmaster.config.policies import policies_importable
from simmaster.config.schema import Config
from simmaster.envs.from_config import open_experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping, single_agent_mapping
from simmaster.evaluation.environments import EvalEnvs, open_eval_envs
from simmaster.launch.ranks import Rank
from simmaster.launch.reaper import reaped_pipes
from simmaster.launch.restarts import Restarts
from simmaster.report.display import Display
from simmaster.report.terminal import open_display
from simmaster.rundir.lock import LockedFolder, lock_folder
from simmaster.rundir.resume import StartingPoint, with_trained_encoding
from simmaster.runtime.callbacks import Callback, open_callbacks
from simmaster.runtime.capacity import check_room_to_launch
from simmaster.runtime.listening import keys_for
from simmaster.runtime.ranks.startup import check_one_learner, meet, share_starting_point
from simmaster.runtime.signals import Signals
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import Launcher
from simmaster.simulators.placement import Placement, check_counts, placement_for
from simmaster.simulators.probing import probe_environment
from simmaster.simulators.ray_cluster import open_cluster
from simmaster.simulators.startup import build_launcher, describe_environments, start_simulators
from simmaster.tensor_envs.opening import open_tensor_env
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys

if TYPE_CHECKING:
    from simmaster.learn.collectives import Collectives
    from simmaster.tensor_envs.adapter import TensorEnv
    from simmaster.training.master import MasterFactory


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The config and resources that all parts of a run share in this process: folder, display, launcher and so on."""

    config: Config
    mapping: PolicyMapping
    start: StartingPoint
    folder: LockedFolder | None
    """Only rank 0 has the run folder, and only it shows anything, calls callbacks or evaluates."""
    display: Display
    callbacks: Sequence[Callback]
    eval_envs: EvalEnvs | None
    rank: Rank
    collectives: "Collectives | None"
    signals: Signals
    restarts: Restarts
    placement: Placement
    launcher: Launcher
    private_pipes: Pipes
    """The addresses for the run's own simulators on this machine."""
    listen: str | None
    """The TCP address that the master must bind too. If there is one, the simulators have not been started yet."""
    keys: MasterKeys | None
    tensor_env: "TensorEnv | None"
    """This rank's tensor environment. If there is one, the launcher has no simulators."""
    master_factory: "MasterFactory | None"
    """The constructor of the user's subclass of `TrainingMaster`, if the config names one."""
    trust: bool
    """Whether a run that a policy loads may name code, whoever made it."""

    @property
    def spare_environment(self) -> int:
        """The first environment number after those of training and periodic evaluation."""
        return self.eval_envs.numbers.stop if self.eval_envs else self.config.env.count

    @property
    def environments(self) -> int:
        """The number of environments in training, in periodic evaluation and in the learner together."""
        return self.spare_environment + self.config.needs.extra_environments


@contextmanager
def open_context(
    config: Config, name: str, given: Sequence[Callback], progress: bool, trust: bool
) -> Iterator[RunContext]:
    """Import the user's code, lock the folder, probe the environment and start the simulators; undo it all on exit.

    `name` names the default run folder, `given` are the caller's callbacks, and `progress` turns on the display.
    """
    rank, keys = Rank.from_environment(), keys_for(config.simulators)
    path = config.run.dir or str(Path.cwd() / "runs" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    with ExitStack() as resources:
        enter = resources.enter_context
        experiment = master_factory = tensor_env = timing = None
        if config.env.id is not None:
            config, experiment = enter(open_experiment(config))
        enter(policies_importable(config))
        callbacks = enter(open_callbacks(config.run.callbacks, given))
        if config.master is not None:
            from simmaster.training.master import open_master_factory

            master_factory = enter(open_master_factory(config.master))

        signals = enter(Signals())
        collectives = enter(meet(rank, config, signals.check))
        folder = None if rank.number else enter(lock_folder(path, must_be_new=config.run.dir is None))
        start = share_starting_point(collectives, StartingPoint.find(folder.path, config) if folder else None)
        encoding, config = config.policy.encoding_version, with_trained_encoding(config, start.checkpoint)
        if experiment is not None and config.policy.encoding_version != encoding:  # Environments depend on it.
            config, experiment = enter(open_experiment(config))

        check_counts(rank.share(config))
        live = config.simulators.processes != 0 and rank.of == 1  # A dashboard would draw over other writers.
        display = enter(closing(open_display(live) if progress and not rank.number else Display()))
        display.starting(config.env.name, describe_environments(config, rank))
        if experiment is not None and config.env.tensor is True:
            own = replace(experiment, resumes=start.resumes, params=start.env_params)
            config, tensor_env = enter(open_tensor_env(config, own, rank))
            mapping = single_agent_mapping(config, tensor_env.spaces)
        else:
            config, mapping, timing = probe_environment(config, experiment, signals.check)
        check_one_learner(config, mapping, rank)
        if config.policy.load is not None and simulator_kind(config).needs_policy:  # Its simulators must match it.
            from simmaster.rundir.starting_weights import with_loaded_settings

            config = with_loaded_settings(config, mapping.lead, config.policy.model_fields_set, start.checkpoint, trust)
        eval_envs = None if rank.number else enter(open_eval_envs(config, mapping, signals.check))

        share = rank.share(config)
        cluster = enter(open_cluster(share.simulators, rank)) if share.simulators.launcher == "ray" else None
        placement = placement_for(config, mapping, timing, rank, cluster.cpus if cluster else None)
        check_room_to_launch(share, mapping, placement)
        if placement.simulators:
            display.placed(placement.description)

        if experiment is not None:
            is_exact = config.run.deterministic and (start.checkpoint is None or start.checkpoint.has_live_state)
            experiment = replace(
                experiment, resumes=start.resumes, params=start.env_params, mapping=mapping, is_exact=is_exact
            )
        private_pipes = enter(reaped_pipes())
        launcher = enter(closing(build_launcher(config, experiment, placement, rank, cluster, keys)))
        listen = config.simulators.listen or (f"tcp://{launcher.host}:0" if launcher.host else None)
        if not listen:  # Otherwise they wait until the address is ours, or they could reach another master.
            start_simulators(launcher, private_pipes, keys)
        yield RunContext(
            config=config,
            mapping=mapping,
            start=start,
            folder=folder,
            display=display,
            callbacks=callbacks,
            eval_envs=eval_envs,
            rank=rank,
            collectives=collectives,
            signals=signals,
            restarts=Restarts(config.simulators.max_restarts, start.restarts),
            placement=placement,
            launcher=launcher,
            private_pipes=private_pipes,
            listen=listen,
            keys=keys,
            tensor_env=tensor_env,
            master_factory=master_factory,
            trust=trust,
        )
