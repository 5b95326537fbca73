"""`build_run`: the second stage of setting up a run, which imports torch and assembles the engine and the run loop."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from simmaster.config.addresses import Address
from simmaster.errors import ConfigError
from simmaster.evaluation.evaluator import EvaluationPlan, Evaluator
from simmaster.kernels.loading import Kernels
from simmaster.launch.allocator import freed_memory_kept
from simmaster.learn.collectives import RankLost
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.threads import repeatable_on_gpu, torch_for_run
from simmaster.master.controls import Controls
from simmaster.remote.experiment import experiment_for_remote_hosts
from simmaster.report.display import Plan, Resumed
from simmaster.rundir.address_file import MasterLocation, published
from simmaster.rundir.checkpoint_file import env_states_in
from simmaster.rundir.folder import RunFolder
from simmaster.rundir.lock import LockedFolder
from simmaster.rundir.logs import read_summary
from simmaster.rundir.resume import Change, compare, scores_are_comparable
from simmaster.runtime.capacity import check_room_to_train
from simmaster.runtime.checkpointer import Checkpointer, TrainedConfig
from simmaster.runtime.context import RunContext
from simmaster.runtime.engine import Engine
from simmaster.runtime.listening import pipes_at
from simmaster.runtime.live_state import LiveState
from simmaster.runtime.loop import RunLoop, follow_first_rank
from simmaster.runtime.policies import (
    build_learners,
    clone_demonstrations,
    closing_learners,
    describe_policies,
    device_of,
    ram_needed,
    resolve_policies,
    restore_learners,
)
from simmaster.runtime.recorder import Recorder
from simmaster.runtime.user_states import UserStates
from simmaster.simulators.launcher import InlineLauncher, RestartingLauncher
from simmaster.simulators.placement import teams_for
from simmaster.simulators.startup import start_simulators
from simmaster.simulators.supervisor import Supervisor
from simmaster.tensor_envs.driver import TensorDriver
from simmaster.training.collector import Collector
from simmaster.training.driver import MasterDriver
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.lockstep import Lockstep
from simmaster.training.master import MasterSetup
from simmaster.training.method import RunPolicies, method_for
from simmaster.training.tapes import Tapes

_RANK_SECONDS = 60.0  # The least time that a rank may be silent for.
_NUMBERS_FOR_EVAL = 256  # `simmaster eval` takes the environment numbers just after the run's own.


@contextmanager
def build_run(context: RunContext) -> Iterator[Callable[[], dict[str, Any]]]:
    """Build a run, and yield the function that runs it to its end and returns its summary.

    The policies and the master are built before the folder is written to, so that a mistake in them changes no file.
    """
    context.signals.check()
    start, rank, checkpoint = context.start, context.rank, context.start.checkpoint
    placement, spare = context.placement, context.spare_environment
    policies = resolve_policies(context.config, context.mapping, checkpoint, rank, context.trust, placement, spare)
    config = policies.config
    context = replace(context, config=config)
    device = device_of(policies, rank.local_number if context.collectives else None, context.tensor_env)
    changes = [] if checkpoint is None else compare(config, checkpoint)
    with ExitStack() as resources:
        enter = resources.enter_context
        enter(torch_for_run(config.run.seed + (start.resumes << 32) + (rank.number << 48)))
        enter(freed_memory_kept())
        if device.type == "cuda":
            enter(torch.cuda.device(device))
            if config.run.deterministic:
                enter(repeatable_on_gpu())

        kernels = enter(closing(Kernels(method_for(spec.config).kernels for spec in policies.specs.values())))
        if config.run.compile:
            policies = policies.with_kernels(kernels)
        saved_states = checkpoint.user_states() if checkpoint else {}
        with _explaining_out_of_memory(device):
            learners = build_learners(policies, device, context.collectives)
        enter(closing_learners(learners))
        engine = enter(_open_engine(context, policies, learners, device, env_states_in(saved_states)))
        if kernels.are_compiling and (config.run.compile is True or config.run.deterministic):
            logging.getLogger("simmaster").info("compiling the kernels, which takes about half a minute.")
            kernels.wait(context.signals.check)
        elif kernels.are_compiling:
            logging.getLogger("simmaster").info("training starts in torch, while the faster kernels are compiled.")
        user_states = UserStates(context.callbacks, engine, saved_states)
        evaluator = None
        if config.eval is not None and context.eval_envs is not None:
            networks = {name: spec.config.policy for name, spec in policies.specs.items()}
            plan, simulators = EvaluationPlan(*context.eval_envs, networks, config.eval), config.simulators
            if isinstance(engine.driver, TensorDriver):
                plan = replace(plan, experiment=replace(plan.experiment, builder=engine.driver.lend), device=device)
                simulators = simulators.model_copy(update={"processes": 0})
            evaluator = enter(closing(Evaluator(plan, simulators, context.restarts, context.signals.check)))
        locations = (
            _serve_remote_hosts(context, engine.driver.controls) if isinstance(engine.driver, MasterDriver) else []
        )
        if context.collectives is not None:
            context.collectives.prepare(device, max(_RANK_SECONDS, config.simulators.timeout_seconds))
        context.signals.check()
        saved_live = checkpoint.live_state() if checkpoint and config.run.deterministic else None
        if checkpoint is not None:
            checkpoint.release_tensors()

        if context.folder is None:
            yield partial(follow_first_rank, engine, start.folder)
            return
        if checkpoint is not None and (reason := engine.rule_met()):
            _warn_of_nothing_to_train(start.folder, reason, changes)
            if summary := _finished_summary(context.folder, changes):
                engine.start(reason)  # This only tells any other ranks.
                yield lambda: summary
                return

        trained = TrainedConfig.record(config, context.folder.path, checkpoint)
        live = LiveState(engine, trained.provenance["code"]) if config.run.deterministic else None
        if live is not None and checkpoint is not None:
            live.resume(checkpoint, saved_live, changes)
        del saved_live
        folder = enter(closing(RunFolder(context.folder, trained.config, checkpoint)))
        enter(published(context.folder.pinned, locations))
        keeps_scores = checkpoint is not None and scores_are_comparable(
            config, context.mapping.lead, changes, checkpoint
        )
        recorder = Recorder(context, engine, folder, keeps_scores)
        checkpointer = Checkpointer(
            context, engine, folder, recorder.flush, user_states, live, trained, evaluator, keeps_scores
        )
        run, listening = config.run, [Address.parse(each.addresses[0]).pair for each in locations]
        resumed = Resumed(checkpoint.facts["steps"], start.seconds, list(map(str, changes))) if checkpoint else None
        description = describe_policies(policies, device)
        context.display.training(
            Plan(folder.path, description, run.steps, run.seconds, run.stop_at_return, listening, resumed)
        )
        yield RunLoop(context, engine, recorder, checkpointer, evaluator).run


@contextmanager
def _open_engine(
    context: RunContext,
    policies: RunPolicies,
    learners: Mapping[str, LearnerHandle],
    device: torch.device,
    env_states: dict[int, bytes],
) -> Iterator[Engine]:
    """Load the learners, build what gathers their experience and the driver of that, and yield the `Engine`."""
    config, method = context.config, method_for(context.config)
    with _explaining_out_of_memory(device):
        spare_bytes = check_room_to_train(config, ram_needed(policies, learners), device.type, context.start.folder)
        restore_learners(policies, learners)
    for cloned in clone_demonstrations(policies, learners, context.signals.check):
        context.display.cloning(*cloned)
    with _explaining_out_of_memory(device):
        progress = method.build_progress(policies, learners, _episode_stats(context), context.collectives)
    is_inline = isinstance(context.launcher, InlineLauncher)
    timeout = math.inf if is_inline else config.simulators.timeout_seconds  # For a debugger.
    if (env := context.tensor_env) is not None:
        assert isinstance(progress, Collector)
        driver = TensorDriver(env, progress, context.rank, config.run.deterministic, context.signals.check)
        driver.env_states.open(context.rank.of, True, env_states)
        yield Engine(context, learners, progress, driver, timeout)
        return
    limits = method_for(policies.specs[context.mapping.lead].config).client_limits(policies, spare_bytes)
    lockstep = None
    if config.run.deterministic:
        assert isinstance(progress, Collector)
        lockstep = Lockstep(progress, teams_for(config, context.mapping), Tapes(config.env.count, context.mapping))
    setup = MasterSetup(config, context.mapping, progress, limits, context.keys, timeout, lockstep)
    with _open_master(context, setup, env_states) as served:
        yield Engine(context, learners, progress, served, timeout)


@contextmanager
def _open_master(context: RunContext, setup: MasterSetup, env_states: dict[int, bytes]) -> Iterator[MasterDriver]:
    """Build the master, and start any simulators that needed its address."""
    config, launcher, supervisor = context.config, context.launcher, None
    pipes = pipes_at(context.listen, context.rank) if context.listen else context.private_pipes
    master = (context.master_factory or method_for(config).master)(*pipes, setup)
    try:
        controls = Controls(master)
        controls.env_states.open(config.env.count, bool(launcher.names), env_states)
        if context.listen:
            pipes = controls.pipes if launcher.host else controls.listen_privately(context.private_pipes)
            start_simulators(launcher, pipes, context.keys)
        if isinstance(launcher, RestartingLauncher):
            controls.reserve(launcher.names)
            steps = config.needs.steps_for_progress
            supervisor = Supervisor(launcher, controls, config.simulators, steps, context.restarts)
        yield MasterDriver(master, controls, launcher, supervisor, setup.lockstep)
    finally:
        master.stop()


def _episode_stats(context: RunContext) -> EpisodeStats:
    run, mapping, is_first = context.config.run, context.mapping, context.rank.number == 0
    target = run.stop_at_return if is_first else None  # Only rank 0 sees every episode.
    agents = sum(map(mapping.seats, mapping.spaces))
    stats = EpisodeStats(list(mapping.spaces), run.return_window, target, agents, forwards=not is_first)
    if (checkpoint := context.start.checkpoint) is not None:
        for name in mapping.spaces:
            stats.restore(name, checkpoint.facts_of(name))
    return stats


def _serve_remote_hosts(context: RunContext, controls: Controls) -> list[MasterLocation]:
    """Accept remote hosts if the run has `simulators.listen`, and return where each rank's master listens."""
    config, rank, ours = context.config, context.rank, None
    if config.simulators.listen:
        key = context.keys.pair.public if context.keys else None
        ours = MasterLocation.of(Address.parse(controls.pipes.c2s), controls.run, key)
    shared: Any = [ours, context.environments]
    by_rank = context.collectives.gather(shared) if context.collectives else [shared]
    if config.simulators.listen:
        experiment = experiment_for_remote_hosts(
            config, context.mapping, context.start.resumes, context.start.env_params
        )
        controls.serve_remote_hosts(experiment, by_rank[0][1] + _NUMBERS_FOR_EVAL + rank.number, rank.of)
    return [MasterLocation(*found) for found, _ in by_rank if found]


def _warn_of_nothing_to_train(folder: Path, reason: str, changes: Sequence[Change]) -> None:
    unused = "; ".join(str(change) for change in changes if not change.is_under("eval", f"run.{reason}"))
    logging.getLogger("simmaster").warning(
        "the run in %s has reached run.%s already, so nothing is trained%s. "
        "Raise that key to go on, or choose another run.dir to start anew.",
        folder,
        reason,
        f", and these changes are not recorded: {unused}" if unused else "",
    )


def _finished_summary(folder: LockedFolder, changes: Sequence[Change]) -> dict[str, Any] | None:
    """Return the saved `summary.json`, or None if the run did not finish or its `eval` settings have changed."""
    summary = read_summary(folder.pinned)
    if summary.get("status") == "finished" and not any(change.is_under("eval") for change in changes):
        return dict(summary, run_dir=str(folder.path))
    return None


@contextmanager
def _explaining_out_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RankLost:
        raise
    except (MemoryError, RuntimeError) as error:
        raise ConfigError(
            f"cannot build the policy and its buffers on {device}: {error}\n"
            "Check algorithm.batch_size, policy.network_kwargs and run.device."
        ) from error
