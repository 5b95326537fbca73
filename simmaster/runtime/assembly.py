"""Building a run's parts, once its spaces are known."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from simmaster.config.loading import dump_config
from simmaster.config.schema import Config
from simmaster.errors import ConfigError, name_of
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.cores import usable_cores
from simmaster.policy.description import describe_policy
from simmaster.report.display import Display, Plan
from simmaster.runtime.callbacks import Callback
from simmaster.runtime.eval_envs import EvalEnvs
from simmaster.runtime.evaluator import Evaluator
from simmaster.runtime.fleet import Fleet, InlineFleet
from simmaster.runtime.folder import RunFolder
from simmaster.runtime.judging import Brief
from simmaster.runtime.recorder import Recorder
from simmaster.runtime.signals import Signals
from simmaster.runtime.supervisor import Supervisor
from simmaster.training.master import TrainingMaster
from simmaster.training.scoreboard import Scoreboard
from simmaster.training.setup import DEFAULT_POLICY, Setup, build_trainer, choose_device, resolve_for_spaces
from simmaster.training.subclass import MasterFactory
from simmaster.training.threads import torch_borrowed
from simmaster.training.trainer import Cores
from simmaster.wire.endpoints import Pipes
from simmaster.wire.spaces import Spaces


class UserCode(NamedTuple):
    """What the config and the caller name, looked up."""

    make_master: MasterFactory | None
    callbacks: Sequence[Callback]
    eval_envs: EvalEnvs | None


@contextmanager
def assemble(
    config: Config,
    name: str,
    spaces: Spaces,
    pipes: Pipes,
    code: UserCode,
    fleet: Fleet,
    display: Display,
    signals: Signals,
) -> Iterator[Supervisor]:
    """The policy, the master and then the run folder, so that a mistake in the first two leaves no folder."""
    config, device = resolve_for_spaces(config, spaces), choose_device(config.run.device)
    run, cores = config.run, usable_cores()
    with ExitStack() as resources:
        resources.enter_context(torch_borrowed(run.seed))
        resources.enter_context(freed_memory_kept())
        try:
            trainer = build_trainer(config, spaces, device, Cores(max(1, cores - len(fleet.names) - 1), cores))
        except (MemoryError, RuntimeError) as error:
            raise ConfigError(
                f"cannot build the policy and its memory on {device}: {error}\n"
                "Check algorithm.batch_size, policy.network_kwargs and run.device."
            ) from error
        timeout = math.inf if isinstance(fleet, InlineFleet) else config.simulators.timeout_seconds
        setup = Setup(
            spaces,
            {DEFAULT_POLICY: trainer},
            Scoreboard(run.return_window, run.stop_at_return),
            timeout,
            config.env.info_keys,
        )
        master = (code.make_master or TrainingMaster)(pipes.c2s, pipes.s2c, setup)
        resources.callback(master.stop)
        evaluator = None
        if config.eval is not None and code.eval_envs is not None:
            brief = Brief(*code.eval_envs, spaces.describe(), config.policy, config.eval)
            evaluator = resources.enter_context(closing(Evaluator(brief, config.simulators, signals.check)))
        signals.check()

        # The saved config leaves out where it lies, so the folder can move and the file can start another run.
        text = dump_config(config.model_copy(update={"run": run.model_copy(update={"dir": None})}))
        folder = resources.enter_context(closing(RunFolder(run.dir, name, text, evaluator is not None)))
        description = f"{name_of(config.algorithm.name)}, {describe_policy(config.policy, spaces.observation, device)}"
        listening = pipes if config.simulators.listen else None
        display.training(Plan(folder.path, description, run.steps, run.seconds, run.stop_at_return, listening))
        recorder = Recorder(config, setup, folder, display, evaluator, code.callbacks, master._set_env_params)
        yield Supervisor(config, setup, master, fleet, recorder, signals)
