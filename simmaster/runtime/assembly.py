"""Building a run's parts, once its spaces are known."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import torch

from simmaster.config.loading import dump_config
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.allocator import freed_memory_kept
from simmaster.learn.threads import repeatable_on_gpu, torch_borrowed
from simmaster.policy.tensors import choose_device
from simmaster.report.display import Display, Plan, Resumed
from simmaster.runtime.callbacks import Callback
from simmaster.runtime.capacity import check_room, most_clients
from simmaster.runtime.changes import compare, same_measure
from simmaster.runtime.eval_envs import EvalEnvs
from simmaster.runtime.evaluator import Evaluator
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet
from simmaster.runtime.folder import RunFolder
from simmaster.runtime.judging import Brief
from simmaster.runtime.keeper import Keeper
from simmaster.runtime.outset import Outset
from simmaster.runtime.recorder import Recorder
from simmaster.runtime.restarts import Restarts
from simmaster.runtime.roster import Roster
from simmaster.runtime.signals import Signals
from simmaster.runtime.supervisor import Supervisor
from simmaster.runtime.watchdog import STUCK_SECONDS, Watchdog
from simmaster.simulators.cast import Cast
from simmaster.simulators.placement import teams
from simmaster.training.master import TrainingMaster
from simmaster.training.scoreboard import Scoreboard
from simmaster.training.setup import Setup
from simmaster.training.subclass import MasterFactory
from simmaster.wire.endpoints import Pipes


class UserCode(NamedTuple):
    """What the config and the caller name, looked up."""

    make_master: MasterFactory | None
    callbacks: Sequence[Callback]
    eval_envs: EvalEnvs | None


@contextmanager
def assemble(
    config: Config,
    outset: Outset,
    cast: Cast,
    pipes: Pipes,
    code: UserCode,
    fleet: Fleet,
    display: Display,
    signals: Signals,
) -> Iterator[Supervisor]:
    """The policy, the master and then the run folder, so that a mistake in the first two changes no file."""
    run, simulators, earlier = config.run, config.simulators, outset.checkpoint
    roster, device = Roster.resolve(config, cast, earlier), choose_device(run.device)
    config = roster.config
    changes = [] if earlier is None else compare(config, earlier)
    with ExitStack() as resources:
        resources.enter_context(torch_borrowed(run.seed + (outset.resumes << 32)))
        resources.enter_context(freed_memory_kept())
        if run.deterministic and device.type == "cuda":
            resources.enter_context(repeatable_on_gpu())
        limitless = isinstance(fleet, InlineFleet)  # For a debugger.
        setup = _set_up(roster, outset.resumes, device, math.inf if limitless else simulators.timeout_seconds)
        master = (code.make_master or TrainingMaster)(pipes.c2s, pipes.s2c, setup)
        resources.callback(master.stop)
        restarts, evaluator = Restarts(simulators.max_restarts, outset.restarts), None
        keeper = Keeper(fleet, master, config, restarts) if isinstance(fleet, ProcessFleet) else None
        watchdog = Watchdog(math.inf if limitless else max(STUCK_SECONDS, simulators.timeout_seconds))
        if config.eval is not None and code.eval_envs is not None:
            brief = Brief(*code.eval_envs, {name: own.policy for name, own in roster.configs.items()}, config.eval)
            evaluator = resources.enter_context(closing(Evaluator(brief, simulators, restarts, signals.check)))
        signals.check()

        # The saved config leaves out where it lies, so the folder can move and the file can start another run.
        text = dump_config(config.model_copy(update={"run": run.model_copy(update={"dir": None})}))
        folder = resources.enter_context(closing(RunFolder(outset.folder, text, earlier)))
        send_params = master._set_env_params
        recorder = Recorder(
            config, setup, outset, folder, display, evaluator, code.callbacks, send_params, restarts, watchdog
        )
        if earlier is not None:
            same_lead = cast.lead == next(iter(earlier.facts["spaces"]))
            recorder.archivist.carry_on(earlier, same_lead and same_measure(config, changes))
        description = "\n".join(roster.describe(name, device) for name in cast.spaces)
        resumed = Resumed(earlier.facts["steps"], outset.seconds, list(map(str, changes))) if earlier else None
        listening = pipes if simulators.listen else None
        display.training(Plan(folder.path, description, run.steps, run.seconds, run.stop_at_return, listening, resumed))
        yield Supervisor(config, setup, master, fleet, keeper, watchdog, recorder, signals)


def _set_up(roster: Roster, resumes: int, device: torch.device, timeout: float) -> Setup:
    config, cast = roster.config, roster.cast
    try:
        learners = roster.build_learners(device, resumes)
        needs = roster.footprint(learners)
        spare = check_room(needs if device.type == "cpu" else {"steps": needs["steps"]})
        roster.restore(learners)
        dispatcher = roster.build_dispatcher(learners, resumes)
    except (MemoryError, RuntimeError) as error:
        raise ConfigError(
            f"cannot build the policy and its memory on {device}: {error}\n"
            "Check algorithm.batch_size, policy.network_kwargs and run.device."
        ) from error
    scoreboard = Scoreboard(list(cast.spaces), config.run.return_window, config.run.stop_at_return)
    if roster.earlier is not None:
        for name in cast.spaces:
            scoreboard.restore(name, roster.earlier.facts_of(name))
    return Setup(
        cast,
        learners,
        dispatcher,
        scoreboard,
        timeout,
        config.env.info_keys,
        most_clients(roster.configs[cast.lead], cast.spaces[cast.lead], spare),
        teams(config.env.count, config.simulators.groups) if config.run.deterministic else None,
    )
