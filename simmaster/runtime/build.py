"""Building a run's parts, once its spaces are known."""

import json
import logging
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from simmaster.config.addresses import Address
from simmaster.config.algorithms import FiniteDifferencesConfig
from simmaster.config.loading import config_tree, dump_config
from simmaster.config.schema import Config
from simmaster.config.yaml_text import Document
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError
from simmaster.evaluation.environments import EvalEnvs
from simmaster.evaluation.evaluator import Brief, Evaluator
from simmaster.finite_differences.learner import FiniteDifferenceLearner
from simmaster.finite_differences.master import Evolution, FiniteDifferenceMaster
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.ranks import Rank
from simmaster.launch.reaper import reaped_pipes
from simmaster.launch.restarts import Restarts
from simmaster.learn.collectives import Collectives, RankLost
from simmaster.learn.handle import AnyLearner
from simmaster.learn.learner import Learner
from simmaster.learn.threads import repeatable_on_gpu, torch_borrowed
from simmaster.master.controls import Controls
from simmaster.remote.experiment import experiment_for_remote_hosts
from simmaster.report.display import Display, Plan, Resumed
from simmaster.rundir.address_file import MasterLocation, published
from simmaster.rundir.checkpoint_file import Checkpoint, env_states_in
from simmaster.rundir.folder import RunFolder
from simmaster.rundir.lock import LockedFolder
from simmaster.rundir.provenance import code_digests, warn_of_changed_code
from simmaster.rundir.resume import Change, StartingPoint, compare, same_measure
from simmaster.rundir.trust import remember
from simmaster.runtime.callbacks import Callback
from simmaster.runtime.capacity import check_room, most_clients
from simmaster.runtime.engine import Engine
from simmaster.runtime.loop import Follower, RunLoop
from simmaster.runtime.policies import RunPolicies
from simmaster.runtime.ranks.sync import RankSync
from simmaster.runtime.recorder import Recorded, Recorder
from simmaster.runtime.signals import Signals
from simmaster.runtime.user_states import UserStates
from simmaster.runtime.watchdog import STUCK_SECONDS, Watchdog
from simmaster.simulators.launcher import InlineLauncher, RestartingLauncher
from simmaster.simulators.launching import Staff
from simmaster.simulators.placement import teams
from simmaster.simulators.supervisor import Supervisor
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.master import MasterFactory, RunMaster, TrainingMaster
from simmaster.training.progress import Progress
from simmaster.training.setup import Setup, TrainingSetup, most_clients_within_lag
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys

_RANK_SECONDS = 60.0  # The least that a rank may be silent for.
_NUMBERS_FOR_EVAL = 256  # `simmaster eval` takes those just after the run's own.


class Stage(NamedTuple):
    """All that is ready before torch is needed."""

    start: StartingPoint
    lock_folder: LockedFolder | None
    """The run folder, on rank 0."""
    mapping: PolicyMapping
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
    start, collectives, rank, launcher = stage.start, stage.collectives, stage.rank, stage.staff.launcher
    roster = RunPolicies.resolve(config, stage.mapping, start.checkpoint, code.trust)
    config, run, simulators = roster.config, config.run, config.simulators
    device = roster.device(rank.local_number if collectives else None)
    changes = [] if start.checkpoint is None else compare(config, start.checkpoint)
    with ExitStack() as resources:
        resources.enter_context(torch_borrowed(run.seed + (start.resumes << 32) + (rank.number << 48)))
        resources.enter_context(freed_memory_kept())
        if device.type == "cuda":
            resources.enter_context(torch.cuda.device(device))
        if run.deterministic and device.type == "cuda":
            resources.enter_context(repeatable_on_gpu())
        timeout = math.inf if isinstance(launcher, InlineLauncher) else simulators.timeout_seconds  # For a debugger.
        restarts = Restarts(simulators.max_restarts, start.restarts)
        site = Site(stage.pipes, stage.staff.keys, timeout, device, start.resumes, rank, collectives)
        setup, master = build_master(roster, site, code.make_master)
        resources.callback(master.stop)
        controls, sync, supervisor, evaluator = Controls(master), None, None, None
        saved = start.checkpoint.user_states() if start.checkpoint else {}
        controls.env_states.open(config.env.count, bool(launcher.names), env_states_in(saved))
        if collectives is not None:
            assert isinstance(setup, TrainingSetup)
            sync = RankSync(collectives, setup, master, controls, restarts)
        if stage.staff.host:
            stage.staff.launch(controls.pipes)
        elif stage.pipes.c2s.startswith("tcp://"):
            stage.staff.launch(controls.listen_privately(resources.enter_context(reaped_pipes())))
        if isinstance(launcher, RestartingLauncher):
            controls.reserve(launcher.names)
            supervisor = Supervisor(launcher, controls, simulators, config.proving_steps, restarts)
        watchdog = Watchdog(max(STUCK_SECONDS, timeout))
        user_states = UserStates(code.callbacks, master, controls.env_states, watchdog, saved)
        engine = Engine(setup, master, controls, launcher, supervisor, watchdog, stage.signals, sync)
        if config.eval is not None and code.eval_envs is not None:
            brief = Brief(*code.eval_envs, {name: own.policy for name, own in roster.configs.items()}, config.eval)
            evaluator = resources.enter_context(closing(Evaluator(brief, simulators, restarts, stage.signals.check)))
        masters = _open_desk(config, stage, controls, evaluator.numbers.stop if evaluator else config.env.count)
        if collectives is not None:
            collectives.prepare(device, max(_RANK_SECONDS, simulators.timeout_seconds))
        stage.signals.check()
        if (earlier := start.checkpoint) is not None:
            earlier.release_tensors()
        if sync is not None and rank.number:
            yield Follower(engine, sync, start.folder).run
            return

        assert stage.lock_folder is not None
        reason = earlier and _rule_met_already(setup, changes, start.folder)
        if reason and (summary := _finished_summary(stage.lock_folder, changes)):
            engine.start(reason)  # This only tells any other ranks.
            yield lambda: summary
            return
        recorded = _recorded(config, stage.lock_folder, earlier)
        folder = resources.enter_context(closing(RunFolder(stage.lock_folder, recorded.config, earlier)))
        resources.enter_context(published(stage.lock_folder.pinned, masters))
        parts = stage.display, evaluator, code.callbacks, restarts, user_states, recorded
        recorder = Recorder(config, engine, start, folder, *parts)
        resumed = None
        if earlier is not None:
            same_lead = stage.mapping.lead == next(iter(earlier.facts["spaces"]))
            recorder.checkpointer.carry_on(earlier, same_lead and same_measure(config, changes, earlier))
            resumed = Resumed(earlier.facts["steps"], start.seconds, list(map(str, changes)))
        description = "\n".join(roster.describe(name, device) for name in stage.mapping.spaces)
        listening = [Address.parse(each.addresses[0]).pair for each in masters]
        plan = Plan(folder.path, description, run.steps, run.seconds, run.stop_at_return, listening, resumed)
        stage.display.training(plan)
        yield RunLoop(config, engine, recorder).run


def _rule_met_already(setup: Setup[Progress], changes: Sequence[Change], folder: Path) -> str | None:
    """The stopping rule that a resumed run has met before it begins, if any. The user is told of it."""
    reason = "stop_at_return" if setup.stats.reached else "steps" if setup.progress.finished else None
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


def _finished_summary(folder: LockedFolder, changes: Sequence[Change]) -> dict[str, Any] | None:
    """The summary of a run with no steps left, unless it has yet to be concluded or is to be evaluated anew."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((folder.pinned / "summary.json").read_bytes())
        if summary["status"] == "finished" and not any(change.is_under("eval") for change in changes):
            return dict(summary, run_dir=str(folder.path))
    return None


def _recorded(config: Config, folder: LockedFolder, earlier: Checkpoint | None) -> Recorded:
    """What this invocation's checkpoints will say that it trained. The user is on record as its maker from here on."""
    # The saved config leaves out where it lies, so the folder can move and the file can start another run.
    text = dump_config(config.model_copy(update={"run": config.run.model_copy(update={"dir": None})}))
    digests = code_digests(config_tree(config))
    provenance = {"id": secrets.token_hex(16), "folder": str(folder.path), "code": digests}
    remember(Document(text, "the config").value, provenance)
    if earlier is not None:
        warn_of_changed_code(earlier.facts["provenance"]["code"], digests)
    return Recorded(text, provenance)


def _open_desk(config: Config, stage: Stage, controls: Controls, environments: int) -> list[MasterLocation]:
    """Let machines be lent, if the run listens. Gives each such rank's master."""
    ours = None
    if config.simulators.listen:
        key = stage.staff.keys.pair.public if stage.staff.keys else None
        ours = MasterLocation.of(Address.parse(controls.pipes.c2s), controls.run, key)
    news: Any = [ours, environments]
    everyones = stage.collectives.gather(news) if stage.collectives else [news]
    if config.simulators.listen:
        first = everyones[0][1] + _NUMBERS_FOR_EVAL
        terms = experiment_for_remote_hosts(config, stage.mapping, stage.start.resumes, stage.start.env_params)
        controls.open_desk(terms, first + stage.rank.number, stage.rank.of)
    return [MasterLocation(*found) for found, _ in everyones if found]


Built = tuple[Setup[Progress], RunMaster]


class Site(NamedTuple):
    """Where and how a master works."""

    pipes: Pipes
    keys: MasterKeys | None
    timeout_seconds: float
    device: torch.device
    resumes: int
    rank: Rank
    collectives: Collectives | None


def build_master(roster: RunPolicies, site: Site, subclass: MasterFactory | None) -> Built:
    """It has bound its addresses, and must be stopped."""
    with _naming_exhaustion(site.device):
        learners = roster.build_learners(site.device, site.resumes, site.rank.number)
        needs = roster.footprint(learners, site.rank)
        spare = check_room(needs if site.device.type == "cpu" else {"steps": needs.get("steps", 0)})
        roster.restore(learners)
    if roster.config.evolves:
        return _evolving(roster, site, learners)
    setup = _for_segments(roster, site, {k: v for k, v in learners.items() if isinstance(v, Learner)}, spare)
    return setup, (subclass or TrainingMaster)(*site.pipes, setup)


def _evolving(roster: RunPolicies, site: Site, learners: Mapping[str, AnyLearner]) -> Built:
    config, earlier, evolver = roster.config, roster.earlier, learners[roster.mapping.lead]
    assert isinstance(evolver, FiniteDifferenceLearner)
    assert isinstance(config.algorithm, FiniteDifferencesConfig)
    steps = earlier.facts["steps"] if earlier else 0
    evolution = Evolution(evolver, config.algorithm, steps, config.run.steps)
    evolution.is_masked = earlier is not None and earlier.facts["masked"][roster.mapping.lead]
    setup = Setup(roster.mapping, learners, evolution, _stats(roster, site), site.timeout_seconds, site.keys)
    return setup, FiniteDifferenceMaster(*site.pipes, setup)


def _for_segments(roster: RunPolicies, site: Site, learners: Mapping[str, Learner], spare_bytes: int) -> TrainingSetup:
    config, mapping, lead = roster.config, roster.mapping, roster.configs[roster.mapping.lead]
    with _naming_exhaustion(site.device):
        if site.collectives is not None:
            for learner in learners.values():  # Whatever each has drawn or loaded.
                learner.match_first_rank(site.collectives)
        collector = roster.build_dispatcher(learners, site.resumes, site.collectives)
    # Only the leading policy's seats count. Too many of the run's own have been warned of already.
    share, crowd = site.rank.share(lead), math.inf
    if config.simulators.listen and (most := most_clients_within_lag(share)) >= share.env.count:
        crowd = most * sum(map(mapping.seats, mapping.spaces)) / mapping.seats(mapping.lead)
    return TrainingSetup(
        mapping,
        learners,
        collector,
        _stats(roster, site),
        site.timeout_seconds,
        site.keys,
        config.env.info_keys,
        most_clients(lead, mapping.spaces[mapping.lead], spare_bytes // site.rank.local_of),
        crowd,
        teams(config.env.count, config.simulators.groups) if config.run.deterministic else None,
    )


def _stats(roster: RunPolicies, site: Site) -> EpisodeStats:
    run, names = roster.config.run, list(roster.mapping.spaces)
    target = None if site.rank.number else run.stop_at_return  # Only rank 0 hears of every episode.
    stats = EpisodeStats(names, run.return_window, target)
    if roster.earlier is not None:
        for name in names:
            stats.restore(name, roster.earlier.facts_of(name))
    return stats


@contextmanager
def _naming_exhaustion(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RankLost:
        raise
    except (MemoryError, RuntimeError) as error:
        raise ConfigError(
            f"cannot build the policy and its memory on {device}: {error}\n"
            "Check algorithm.batch_size, policy.network_kwargs and run.device."
        ) from error
