"""`train`: from a config to a finished run.

Torch takes seconds to import, so nothing here does that until the config has been checked and the
simulators are starting.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from simmaster.config.addresses import Address
from simmaster.config.loading import Source, config_name, load_config
from simmaster.config.policies import policies_importable
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.limits import usable_cores
from simmaster.report.display import Display
from simmaster.report.terminal import open_display
from simmaster.runtime.callbacks import Callback, CallbackFailure, open_callbacks
from simmaster.runtime.capacity import check_room_to_launch
from simmaster.runtime.claim import claim
from simmaster.runtime.eval_envs import open_eval_envs
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet, SimulatorFailure
from simmaster.runtime.outset import Outset
from simmaster.runtime.probing import find_cast
from simmaster.runtime.signals import Signals
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import placement_for
from simmaster.simulators.recipes import open_experiment
from simmaster.wire.endpoints import Pipes, private_pipes


def train(
    config: Source,
    overrides: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback] | Callback = (),
    *,
    progress: bool = False,
) -> dict[str, Any]:
    """Train, and return the run's summary.

    `config` is a path, the name of a shipped config or a nested dict. `overrides` maps dotted keys
    to values, as in `{"run.steps": 1e6}`. Each callback gets `(run, metrics)` at each report, on this
    thread. With `progress`, the run is shown on standard output. A `run.dir` that holds a run is resumed.

    Raises `ConfigError` before training begins, `RunError` after, and `KeyboardInterrupt` on SIGINT
    or SIGTERM; in each case after saving what there is and ending every process. An exception from
    one of `callbacks` is then raised as it is.
    """
    given = [callbacks] if callable(callbacks) else list(callbacks or ())
    try:
        return _train(load_config(config, overrides), config_name(config), given, progress)
    except CallbackFailure as failure:
        if failure.__cause__ is None or not any(failure.callback is callback for callback in given):
            raise
        error = failure.__cause__
    raise error  # Out here, so that its traceback is the user's alone.


def _train(settings: Config, name: str, given: Sequence[Callback], progress: bool) -> dict[str, Any]:
    with ExitStack() as resources:
        experiment = None
        if settings.env.id is not None:
            settings, experiment = resources.enter_context(open_experiment(settings))
        resources.enter_context(policies_importable(settings))
        callbacks = resources.enter_context(open_callbacks(settings.run.callbacks, given))
        make_master = None
        if settings.master is not None:
            from simmaster.training.subclass import open_master_factory

            make_master = resources.enter_context(open_master_factory(settings.master))

        signals = resources.enter_context(Signals())
        outset = Outset.find(resources.enter_context(claim(settings.run.dir, name)), settings)
        listen = settings.simulators.listen
        pipes = Pipes(*Address.parse(listen).pair) if listen else resources.enter_context(private_pipes())
        live = settings.simulators.processes != 0  # A dashboard would draw over a debugger.
        display = resources.enter_context(closing(open_display(live) if progress else Display()))
        display.starting(settings.env.name, _plan(settings))
        settings, cast = find_cast(settings, experiment, signals.check)
        check_room_to_launch(settings, cast)
        eval_envs = resources.enter_context(open_eval_envs(settings, cast, signals.check))
        experiment = experiment and replace(experiment, resumes=outset.resumes, params=outset.env_params, cast=cast)
        fleet = resources.enter_context(closing(_fleet(settings, experiment)))
        if listen is None:  # Otherwise not before the address is ours: these simulators could reach another master.
            _launch(fleet, pipes)

        from simmaster.runtime.assembly import UserCode, assemble

        signals.check()
        code = UserCode(make_master, callbacks, eval_envs)
        with assemble(settings, outset, cast, pipes, code, fleet, display, signals) as supervisor:
            if listen is not None:
                _launch(fleet, Pipes(*Address.parse(listen).local_pair))
            return supervisor.run()


def _fleet(config: Config, experiment: Experiment | None) -> Fleet:
    placement = placement_for(config, usable_cores())
    if placement and config.simulators.processes == 0:
        assert experiment is not None
        return InlineFleet(experiment, placement[0])
    return ProcessFleet(experiment, placement)


def _launch(fleet: Fleet, pipes: Pipes) -> None:
    try:
        fleet.launch(pipes)
    except SimulatorFailure as failure:
        raise ConfigError(str(failure)) from failure.__cause__


def _plan(config: Config) -> str:
    if not (count := len(placement_for(config, usable_cores()))):
        return "a master for outside simulators"
    where = f"{count} simulator process{'es' * (count > 1)}" if config.simulators.processes else "this process"
    return f"{config.env.count} × {config.env.name} in {where}"
