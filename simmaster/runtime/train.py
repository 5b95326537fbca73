"""`train`: from a config to a finished run.

Torch takes seconds to import, so nothing here does that until the config has been checked and the
simulators are starting.
"""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from simmaster.config.addresses import Address
from simmaster.config.loading import Source, config_name, load_config
from simmaster.config.references import importable
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.cores import usable_cores
from simmaster.report.display import Display
from simmaster.report.terminal import open_display
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet, SimulatorFailure
from simmaster.runtime.folder import check_available
from simmaster.runtime.probing import find_spaces
from simmaster.runtime.signals import Signals
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import placement_for
from simmaster.simulators.recipes import open_experiment
from simmaster.wire.endpoints import Pipes, private_pipes


def train(config: Source, overrides: Mapping[str, Any] | None = None, *, progress: bool = False) -> dict[str, Any]:
    """Train, and return the run's summary.

    `config` is a path, the name of a shipped config or a nested dict. `overrides` maps dotted keys
    to values, as in `{"run.steps": 1e6}`. With `progress`, the run is shown on standard output.

    Raises `ConfigError` before training begins, `RunError` after, and `KeyboardInterrupt` on SIGINT
    or SIGTERM; in each case after saving what there is and ending every process.
    """
    settings = load_config(config, overrides)
    check_available(settings.run.dir)
    with ExitStack() as resources:
        experiment = None
        if settings.env.id is not None:
            settings, experiment = resources.enter_context(open_experiment(settings))
        resources.enter_context(importable(settings.policy.network, "policy.network"))
        make_master = None
        if settings.master is not None:
            from simmaster.training.subclass import open_master_factory

            make_master = resources.enter_context(open_master_factory(settings.master))

        signals = resources.enter_context(Signals())
        listen = settings.simulators.listen
        pipes = Pipes(*Address.parse(listen).pair) if listen else resources.enter_context(private_pipes())
        live = settings.simulators.processes != 0  # A dashboard would draw over a debugger.
        display = resources.enter_context(closing(open_display(live) if progress else Display()))
        display.starting(settings.env.name, _plan(settings))
        settings, spaces = find_spaces(settings, experiment, signals.check)
        fleet = resources.enter_context(closing(_fleet(settings, experiment)))
        if listen is None:  # Otherwise not before the address is ours: these simulators could reach another master.
            _launch(fleet, pipes)

        from simmaster.runtime.assembly import assemble

        signals.check()
        with assemble(settings, config_name(config), spaces, pipes, make_master, fleet, display, signals) as supervisor:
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
