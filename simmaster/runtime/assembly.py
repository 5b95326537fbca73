"""Building a run's parts, once its spaces are known."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import torch

from simmaster.config.addresses import Address
from simmaster.config.loading import dump_config
from simmaster.config.schema import Config
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.ranks import Rank
from simmaster.learn.collectives import Collectives
from simmaster.learn.threads import repeatable_on_gpu, torch_borrowed
from simmaster.master.controls import Controls
from simmaster.report.display import Display, Plan, Resumed
from simmaster.runtime.address_file import Whereabouts, published
from simmaster.runtime.callbacks import Callback
from simmaster.runtime.changes import compare, same_measure
from simmaster.runtime.engine import Engine
from simmaster.runtime.eval_envs import EvalEnvs
from simmaster.runtime.evaluator import Evaluator
from simmaster.runtime.fleet import InlineFleet, KeptFleet
from simmaster.runtime.folder import RunFolder
from simmaster.runtime.follower import Follower
from simmaster.runtime.judging import Brief
from simmaster.runtime.keeper import Keeper
from simmaster.runtime.liaison import Liaison
from simmaster.runtime.masters import Site, build_master
from simmaster.runtime.outset import Outset
from simmaster.runtime.recorder import Recorder
from simmaster.runtime.restarts import Restarts
from simmaster.runtime.roster import Roster
from simmaster.runtime.signals import Signals
from simmaster.runtime.staffing import Staff
from simmaster.runtime.supervisor import Supervisor
from simmaster.runtime.watchdog import STUCK_SECONDS, Watchdog
from simmaster.simulators.cast import Cast
from simmaster.simulators.terms import terms_for
from simmaster.training.setup import TrainingSetup
from simmaster.training.subclass import MasterFactory
from simmaster.wire.endpoints import Pipes

_RANK_SECONDS = 60.0  # The least that a rank may be silent for.
_NUMBERS_FOR_EVAL = 256  # `simmaster eval` takes those just after the run's own.


class Stage(NamedTuple):
    """All that is ready before torch is needed."""

    outset: Outset
    cast: Cast
    pipes: Pipes
    staff: Staff
    rank: Rank
    collectives: Collectives | None
    display: Display
    signals: Signals


class UserCode(NamedTuple):
    """What the config and the caller name, looked up."""

    make_master: MasterFactory | None
    callbacks: Sequence[Callback]
    eval_envs: EvalEnvs | None


@contextmanager
def assemble(config: Config, stage: Stage, code: UserCode) -> Iterator[Callable[[], dict[str, Any]]]:
    """What runs the run. The policy, the master and then the folder, so that a mistake in those two changes no file."""
    outset, collectives, rank, fleet = stage.outset, stage.collectives, stage.rank, stage.staff.fleet
    roster = Roster.resolve(config, stage.cast, outset.checkpoint)
    config, run, simulators = roster.config, config.run, config.simulators
    device = roster.device(rank.local_number if collectives else None)
    changes = [] if outset.checkpoint is None else compare(config, outset.checkpoint)
    with ExitStack() as resources:
        resources.enter_context(torch_borrowed(run.seed + (outset.resumes << 32) + (rank.number << 48)))
        resources.enter_context(freed_memory_kept())
        if device.type == "cuda":
            resources.enter_context(torch.cuda.device(device))
        if run.deterministic and device.type == "cuda":
            resources.enter_context(repeatable_on_gpu())
        timeout = math.inf if isinstance(fleet, InlineFleet) else simulators.timeout_seconds  # For a debugger.
        restarts = Restarts(simulators.max_restarts, outset.restarts)
        site = Site(stage.pipes, stage.staff.keys, timeout, device, outset.resumes, rank, collectives)
        setup, master = build_master(roster, site, code.make_master)
        resources.callback(master.stop)
        controls, liaison, keeper, evaluator = Controls(master), None, None, None
        if collectives is not None:
            assert isinstance(setup, TrainingSetup)
            liaison = Liaison(collectives, setup, master, controls, restarts)
        if stage.pipes.c2s.startswith("tcp://"):
            stage.staff.launch(controls.pipes)
        if isinstance(fleet, KeptFleet):
            controls.reserve(fleet.names)
            keeper = Keeper(fleet, controls, simulators, config.proving_steps, restarts)
        watchdog = Watchdog(max(STUCK_SECONDS, timeout))
        engine = Engine(setup, master, controls, fleet, keeper, watchdog, stage.signals, liaison)
        if config.eval is not None and code.eval_envs is not None:
            brief = Brief(*code.eval_envs, {name: own.policy for name, own in roster.configs.items()}, config.eval)
            evaluator = resources.enter_context(closing(Evaluator(brief, simulators, restarts, stage.signals.check)))
        masters = _open_desk(config, stage, controls, evaluator.numbers.stop if evaluator else config.env.count)
        if collectives is not None:
            collectives.prepare(device, max(_RANK_SECONDS, simulators.timeout_seconds))
        stage.signals.check()
        if liaison is not None and rank.number:
            yield Follower(engine, liaison, outset.folder).run
            return

        # The saved config leaves out where it lies, so the folder can move and the file can start another run.
        text = dump_config(config.model_copy(update={"run": run.model_copy(update={"dir": None})}))
        folder = resources.enter_context(closing(RunFolder(outset.folder, text, outset.checkpoint)))
        resources.enter_context(published(folder.path, masters))
        recorder = Recorder(config, engine, outset, folder, stage.display, evaluator, code.callbacks, restarts)
        resumed = None
        if (earlier := outset.checkpoint) is not None:
            same_lead = stage.cast.lead == next(iter(earlier.facts["spaces"]))
            recorder.archivist.carry_on(earlier, same_lead and same_measure(config, changes))
            resumed = Resumed(earlier.facts["steps"], outset.seconds, list(map(str, changes)))
        description = "\n".join(roster.describe(name, device) for name in stage.cast.spaces)
        listening = [Address.parse(each.addresses[0]).pair for each in masters]
        plan = Plan(folder.path, description, run.steps, run.seconds, run.stop_at_return, listening, resumed)
        stage.display.training(plan)
        yield Supervisor(config, engine, recorder).run


def _open_desk(config: Config, stage: Stage, controls: Controls, environments: int) -> list[Whereabouts]:
    """Let machines be lent, if the run listens. Gives each such rank's master."""
    ours = None
    if config.simulators.listen:
        key = stage.staff.keys.pair.public if stage.staff.keys else None
        ours = Whereabouts.of(Address.parse(controls.pipes.c2s), controls.run, key)
    news: Any = [ours, environments]
    everyones = stage.collectives.gather(news) if stage.collectives else [news]
    if config.simulators.listen:
        first = everyones[0][1] + _NUMBERS_FOR_EVAL
        terms = terms_for(config, stage.cast, stage.outset.resumes, stage.outset.env_params)
        controls.open_desk(terms, first + stage.rank.number, stage.rank.of)
    return [Whereabouts(*found) for found, _ in everyones if found]
