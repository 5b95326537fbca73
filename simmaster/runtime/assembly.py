"""Building a run's parts, once its spaces are known."""

import json
import logging
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from simmaster.config.addresses import Address
from simmaster.config.loading import config_tree, dump_config
from simmaster.config.schema import Config
from simmaster.config.yaml_text import Document
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.ranks import Rank
from simmaster.launch.reaper import reaped_pipes
from simmaster.learn.collectives import Collectives
from simmaster.learn.threads import repeatable_on_gpu, torch_borrowed
from simmaster.master.controls import Controls
from simmaster.report.display import Display, Plan, Resumed
from simmaster.runtime.address_file import Whereabouts, published
from simmaster.runtime.callbacks import Callback
from simmaster.runtime.changes import Change, compare, same_measure
from simmaster.runtime.checkpoint_file import Checkpoint
from simmaster.runtime.claim import Claim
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
from simmaster.runtime.provenance import code_digests, warn_of_changed_code
from simmaster.runtime.recorder import Recorded, Recorder
from simmaster.runtime.restarts import Restarts
from simmaster.runtime.roster import Roster
from simmaster.runtime.signals import Signals
from simmaster.runtime.staffing import Staff
from simmaster.runtime.supervisor import Supervisor
from simmaster.runtime.trust import remember
from simmaster.runtime.user_states import UserStates, env_states_in
from simmaster.runtime.watchdog import STUCK_SECONDS, Watchdog
from simmaster.simulators.cast import Cast
from simmaster.simulators.terms import terms_for
from simmaster.training.progress import Progress
from simmaster.training.setup import Setup, TrainingSetup
from simmaster.training.subclass import MasterFactory
from simmaster.wire.endpoints import Pipes

_RANK_SECONDS = 60.0  # The least that a rank may be silent for.
_NUMBERS_FOR_EVAL = 256  # `simmaster eval` takes those just after the run's own.


class Stage(NamedTuple):
    """All that is ready before torch is needed."""

    outset: Outset
    claim: Claim | None
    """The run folder, on rank 0."""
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
    trust: bool
    """Whether a run that a policy loads may name code, whoever made it."""


@contextmanager
def assemble(config: Config, stage: Stage, code: UserCode) -> Iterator[Callable[[], dict[str, Any]]]:
    """What runs the run. The policy, the master and then the folder, so that a mistake in those two changes no file."""
    outset, collectives, rank, fleet = stage.outset, stage.collectives, stage.rank, stage.staff.fleet
    roster = Roster.resolve(config, stage.cast, outset.checkpoint, code.trust)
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
        saved = outset.checkpoint.user_states() if outset.checkpoint else {}
        controls.env_states.open(config.env.count, bool(fleet.names), env_states_in(saved))
        if collectives is not None:
            assert isinstance(setup, TrainingSetup)
            liaison = Liaison(collectives, setup, master, controls, restarts)
        if stage.staff.host:
            stage.staff.launch(controls.pipes)
        elif stage.pipes.c2s.startswith("tcp://"):
            stage.staff.launch(controls.listen_privately(resources.enter_context(reaped_pipes())))
        if isinstance(fleet, KeptFleet):
            controls.reserve(fleet.names)
            keeper = Keeper(fleet, controls, simulators, config.proving_steps, restarts)
        watchdog = Watchdog(max(STUCK_SECONDS, timeout))
        user_states = UserStates(code.callbacks, master, controls.env_states, watchdog, saved)
        engine = Engine(setup, master, controls, fleet, keeper, watchdog, stage.signals, liaison)
        if config.eval is not None and code.eval_envs is not None:
            brief = Brief(*code.eval_envs, {name: own.policy for name, own in roster.configs.items()}, config.eval)
            evaluator = resources.enter_context(closing(Evaluator(brief, simulators, restarts, stage.signals.check)))
        masters = _open_desk(config, stage, controls, evaluator.numbers.stop if evaluator else config.env.count)
        if collectives is not None:
            collectives.prepare(device, max(_RANK_SECONDS, simulators.timeout_seconds))
        stage.signals.check()
        if (earlier := outset.checkpoint) is not None:
            earlier.release_tensors()
        if liaison is not None and rank.number:
            yield Follower(engine, liaison, outset.folder).run
            return

        assert stage.claim is not None
        reason = earlier and _rule_met_already(setup, changes, outset.folder)
        if reason and (summary := _finished_summary(stage.claim, changes)):
            engine.start(reason)  # This only tells any other ranks.
            yield lambda: summary
            return
        recorded = _recorded(config, stage.claim, earlier)
        folder = resources.enter_context(closing(RunFolder(stage.claim, recorded.config, earlier)))
        resources.enter_context(published(stage.claim.pinned, masters))
        parts = stage.display, evaluator, code.callbacks, restarts, user_states, recorded
        recorder = Recorder(config, engine, outset, folder, *parts)
        resumed = None
        if earlier is not None:
            same_lead = stage.cast.lead == next(iter(earlier.facts["spaces"]))
            recorder.archivist.carry_on(earlier, same_lead and same_measure(config, changes, earlier))
            resumed = Resumed(earlier.facts["steps"], outset.seconds, list(map(str, changes)))
        description = "\n".join(roster.describe(name, device) for name in stage.cast.spaces)
        listening = [Address.parse(each.addresses[0]).pair for each in masters]
        plan = Plan(folder.path, description, run.steps, run.seconds, run.stop_at_return, listening, resumed)
        stage.display.training(plan)
        yield Supervisor(config, engine, recorder).run


def _rule_met_already(setup: Setup[Progress], changes: Sequence[Change], folder: Path) -> str | None:
    """The stopping rule that a resumed run has met before it begins, if any. The user is told of it."""
    reason = "stop_at_return" if setup.scoreboard.reached else "steps" if setup.progress.finished else None
    if reason is not None:
        unused = "; ".join(str(change) for change in changes if not change.is_under("eval", f"run.{reason}"))
        logging.getLogger("simmaster").warning(
            "the run in %s has reached run.%s already, so nothing is trained%s. "
            "Raise that key to go on, or choose another run.dir to start anew.",
            folder,
            reason,
            f", and these changes are not recorded: {unused}" if unused else "",
        )
    return reason


def _finished_summary(folder: Claim, changes: Sequence[Change]) -> dict[str, Any] | None:
    """The summary of a run with no steps left, unless it has yet to be concluded or is to be evaluated anew."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((folder.pinned / "summary.json").read_bytes())
        if summary["status"] == "finished" and not any(change.is_under("eval") for change in changes):
            return dict(summary, run_dir=str(folder.path))
    return None


def _recorded(config: Config, folder: Claim, earlier: Checkpoint | None) -> Recorded:
    """What this invocation's checkpoints will say that it trained. The user is on record as its maker from here on."""
    # The saved config leaves out where it lies, so the folder can move and the file can start another run.
    text = dump_config(config.model_copy(update={"run": config.run.model_copy(update={"dir": None})}))
    digests = code_digests(config_tree(config))
    provenance = {"id": secrets.token_hex(16), "folder": str(folder.path), "code": digests}
    remember(Document(text, "the config").value, provenance)
    if earlier is not None:
        warn_of_changed_code(earlier.facts["provenance"]["code"], digests)
    return Recorded(text, provenance)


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
