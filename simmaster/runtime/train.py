"""`train`: from a config to a finished run.

Torch takes seconds to import, so nothing here does that until the config has been checked and the
simulators are starting.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from simmaster.config.loading import Source, config_name
from simmaster.config.policies import policies_importable
from simmaster.config.schema import Config
from simmaster.envs.from_config import open_experiment
from simmaster.evaluation.environments import open_eval_envs
from simmaster.files import working_folder_kept
from simmaster.launch.ranks import Rank
from simmaster.launch.reaper import reaped_pipes
from simmaster.report.display import Display
from simmaster.report.terminal import open_display
from simmaster.report.unblocked import output_unblocked
from simmaster.rundir.lock import lock_folder
from simmaster.rundir.resume import StartingPoint, with_trained_encoding
from simmaster.rundir.trust import open_config
from simmaster.runtime.callbacks import Callback, CallbackFailure, open_callbacks
from simmaster.runtime.capacity import check_room_to_launch
from simmaster.runtime.listening import keys_for, pipes_at
from simmaster.runtime.ranks.startup import check_one_learner, meet, share_starting_point
from simmaster.runtime.signals import Signals
from simmaster.simulators.launching import describe_staff, open_staff
from simmaster.simulators.probing import find_policy_mapping


def train(
    config: Source,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] | Callback = (),
    *,
    progress: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Train, and return the run's summary.

    `config` is a path, the name of a shipped config or a nested dict. `overrides` maps dotted keys
    to values, as in `{"run.steps": 1e6}`. Each callback gets `(run, metrics)` at each report, on this
    thread. With `progress`, the run is shown on standard output. A `run.dir` that holds a run is resumed.
    `trust` allows the code that someone else's run names, when that run's config or policies are used.
    Under `torchrun` each rank calls this, and only rank 0 shows anything, calls callbacks or writes.

    Raises `ConfigError` before training begins, `RunError` after, and `KeyboardInterrupt` on SIGINT
    or SIGTERM; in each case after saving what there is and ending every process. An exception from
    one of `callbacks` is then raised as it is.
    """
    given = [callbacks] if callable(callbacks) else list(callbacks or ())
    try:
        with working_folder_kept(), output_unblocked():
            return _train(open_config(config, overrides, trust), config_name(config), given, progress, trust)
    except CallbackFailure as failure:
        if failure.__cause__ is None or not any(failure.callback is callback for callback in given):
            raise
        error = failure.__cause__
    raise error  # Out here, so that its traceback is the user's alone.


def _train(settings: Config, name: str, given: Sequence[Callback], progress: bool, trust: bool) -> dict[str, Any]:
    rank, keys = Rank.from_environment(), keys_for(settings.simulators)
    folder = settings.run.dir or str(Path.cwd() / "runs" / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    with ExitStack() as resources:
        experiment = None
        if settings.env.id is not None:
            settings, experiment = resources.enter_context(open_experiment(settings))
        resources.enter_context(policies_importable(settings))
        callbacks = resources.enter_context(open_callbacks(settings.run.callbacks, given))
        make_master = None
        if settings.master is not None:
            from simmaster.training.master import open_master_factory

            make_master = resources.enter_context(open_master_factory(settings.master))

        signals = resources.enter_context(Signals())
        collectives = resources.enter_context(meet(rank, settings, signals.check))
        claimed = None if rank.number else resources.enter_context(lock_folder(folder, settings.run.dir is None))
        start = share_starting_point(collectives, StartingPoint.find(claimed.path, settings) if claimed else None)
        settings = with_trained_encoding(settings, start.checkpoint)
        if experiment is not None:  # Again, now that the encoding is known.
            settings, experiment = resources.enter_context(open_experiment(settings))
        live = settings.simulators.processes != 0 and rank.of == 1  # A dashboard would draw over other writers.
        display = resources.enter_context(closing(open_display(live) if progress and not rank.number else Display()))
        display.starting(settings.env.name, describe_staff(settings, rank))
        settings, mapping = find_policy_mapping(settings, experiment, signals.check)
        check_one_learner(settings, mapping, rank)
        check_room_to_launch(rank.share(settings), mapping, rank.cores)
        eval_envs = None if rank.number else resources.enter_context(open_eval_envs(settings, mapping, signals.check))
        experiment = experiment and replace(experiment, resumes=start.resumes, params=start.env_params, mapping=mapping)
        private = resources.enter_context(reaped_pipes())
        staff = resources.enter_context(open_staff(settings, experiment, keys, rank))
        listen = settings.simulators.listen or (staff.host and f"tcp://{staff.host}:0")
        if not listen:  # Otherwise not before the address is ours: these simulators could reach another master.
            staff.launch(private)

        from simmaster.runtime.build import Stage, UserCode, assemble

        signals.check()
        pipes = pipes_at(listen, rank) if listen else private
        stage = Stage(start, claimed, mapping, pipes, staff, rank, collectives, display, signals)
        with assemble(settings, stage, UserCode(make_master, callbacks, eval_envs, trust)) as run:
            return run()
