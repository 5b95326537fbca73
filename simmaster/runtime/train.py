"""`train`: from a config to a finished run.

Torch takes seconds to import, so nothing here does that until the config has been checked and the
simulators are starting.
"""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from simmaster.config.addresses import Address
from simmaster.config.loading import Source, config_name, load_config
from simmaster.config.schema import Config, EnvConfig
from simmaster.errors import ConfigError
from simmaster.launch.cores import usable_cores
from simmaster.report.display import Display
from simmaster.report.terminal import open_display
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet, SimulatorFailure
from simmaster.runtime.folder import check_available
from simmaster.runtime.signals import Signals
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import place
from simmaster.simulators.recipes import open_experiment
from simmaster.wire.endpoints import Pipes, private_pipes
from simmaster.wire.spaces import SpaceError, Spaces, build_space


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
        spaces, experiment = None, None
        if settings.env.id is None:
            spaces = _declared_spaces(settings.env)
        else:
            settings, experiment = resources.enter_context(open_experiment(settings))
        make_master = None
        if settings.master is not None:
            from simmaster.training.subclass import open_master_factory

            make_master = resources.enter_context(open_master_factory(settings.master))

        signals = resources.enter_context(Signals())
        listen = settings.simulators.listen
        pipes = Pipes(*Address.parse(listen).pair) if listen else resources.enter_context(private_pipes())
        fleet = resources.enter_context(closing(_fleet(settings, experiment)))
        live = not isinstance(fleet, InlineFleet)  # A dashboard would draw over a debugger.
        display = resources.enter_context(closing(open_display(live) if progress else Display()))
        display.starting(_env_name(settings.env), _plan(settings, fleet))
        spaces = spaces or fleet.probe(signals.check)
        if listen is None:  # Otherwise not before the address is ours: these simulators could reach another master.
            _launch(fleet, pipes)

        from simmaster.runtime.assembly import assemble

        signals.check()
        with assemble(settings, config_name(config), spaces, pipes, make_master, fleet, display, signals) as supervisor:
            if listen is not None:
                _launch(fleet, Pipes(*Address.parse(listen).local_pair))
            return supervisor.run()


def _declared_spaces(env: EnvConfig) -> Spaces:
    built = []
    for key in ("observation_space", "action_space"):
        try:
            built.append(build_space(getattr(env, key)))
        except SpaceError as error:
            raise ConfigError(f"env.{key}: {error}") from None
    return Spaces(*built)


def _fleet(config: Config, experiment: Experiment | None) -> Fleet:
    settings = config.simulators
    if settings.launcher == "none":
        return ProcessFleet(experiment, [], settings.startup_seconds)
    assert experiment is not None
    placement = place(config.env.count, settings.processes, settings.groups, usable_cores())
    if settings.processes == 0:
        return InlineFleet(experiment, placement[0])
    return ProcessFleet(experiment, placement, settings.startup_seconds)


def _launch(fleet: Fleet, pipes: Pipes) -> None:
    try:
        fleet.launch(pipes)
    except SimulatorFailure as failure:
        raise ConfigError(str(failure)) from failure.__cause__


def _env_name(env: EnvConfig) -> str:
    if isinstance(env.id, str):
        return env.id.rpartition("/")[2] if ":" in env.id else env.id
    return "outside simulators" if env.id is None else getattr(env.id, "__name__", str(env.id))


def _plan(config: Config, fleet: Fleet) -> str:
    if not (count := len(fleet.names)):
        return "a master for outside simulators"
    where = "this process" if isinstance(fleet, InlineFleet) else f"{count} simulator process{'es' * (count > 1)}"
    return f"{config.env.count} × {_env_name(config.env)} in {where}"
