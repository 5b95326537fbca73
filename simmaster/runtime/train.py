"""`train`: from a config to a finished run."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

from simmaster.config.defaults import for_atari
from simmaster.config.loading import Source, config_name, dump_config, load_config
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.cores import usable_cores
from simmaster.master.clients import MAX_CLIENTS
from simmaster.report.display import Display, Plan
from simmaster.report.terminal import open_display
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet, SimulatorFailure
from simmaster.runtime.folder import RunFolder, check_available
from simmaster.runtime.signals import Signals
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import place
from simmaster.simulators.recipes import builds_atari, open_recipe
from simmaster.wire.endpoints import Pipes, private_pipes
from simmaster.wire.spaces import Spaces


def train(config: Source, overrides: Mapping[str, Any] | None = None, *, progress: bool = False) -> dict[str, Any]:
    """Train, and return the run's summary.

    `config` is a path, the name of a shipped config or a nested dict. `overrides` maps dotted keys
    to values, as in `{"run.steps": 1e6}`. With `progress`, the run is shown on standard output.

    Raises `ConfigError` before training begins, `RunError` after, and `KeyboardInterrupt` on SIGINT
    or SIGTERM; in each case after saving what there is and ending every process.
    """
    settings = load_config(config, overrides)
    check_available(settings.run.dir)
    if settings.env.count > MAX_CLIENTS:
        raise ConfigError(f"env.count is {settings.env.count:,}, but one master serves at most {MAX_CLIENTS:,}.")
    simulators = settings.simulators
    placement = place(settings.env.count, simulators.processes, simulators.groups, usable_cores())
    with ExitStack() as resources:
        recipe = resources.enter_context(open_recipe(settings.env))
        if builds_atari(recipe):
            settings = for_atari(settings)
        experiment = Experiment(
            recipe, settings.run.seed, settings.env.atari.clip_rewards, settings.env.atari.life_loss
        )
        inline = simulators.processes == 0

        signals = resources.enter_context(Signals())
        display = resources.enter_context(closing(open_display(live=not inline) if progress else Display()))
        display.starting(_env_name(settings), settings.env.count, 0 if inline else len(placement))
        pipes = resources.enter_context(private_pipes())
        fleet: Fleet = (
            InlineFleet(experiment, placement[0])
            if inline
            else ProcessFleet(experiment, placement, simulators.startup_seconds)
        )
        resources.callback(fleet.close)
        spaces = fleet.probe(signals.check)
        try:
            fleet.launch(pipes)
        except SimulatorFailure as failure:
            raise ConfigError(str(failure)) from failure.__cause__
        return _train(settings, config_name(config), spaces, pipes, fleet, display, signals)


def _train(
    config: Config, name: str, spaces: Spaces, pipes: Pipes, fleet: Fleet, display: Display, signals: Signals
) -> dict[str, Any]:
    # Torch takes seconds to import. Doing so here reports mistakes at once, and lets the simulators start meanwhile.
    from simmaster.runtime.recorder import Recorder
    from simmaster.runtime.supervisor import Supervisor
    from simmaster.training.master import TrainingMaster
    from simmaster.training.scoreboard import Scoreboard
    from simmaster.training.setup import DEFAULT_POLICY, Setup, build_trainer, choose_device, resolve_for_spaces
    from simmaster.training.threads import one_thread
    from simmaster.training.trainer import Cores

    signals.check()
    config, device = resolve_for_spaces(config, spaces), choose_device(config.run.device)
    run, cores = config.run, usable_cores()
    with ExitStack() as resources:
        resources.enter_context(one_thread())
        resources.enter_context(freed_memory_kept())
        try:
            trainer = build_trainer(config, spaces, device, Cores(max(1, cores - len(fleet.names) - 1), cores))
        except (MemoryError, RuntimeError) as error:
            raise ConfigError(
                f"cannot build the policy and its memory on {device}: {error}\n"
                "Check algorithm.batch_size, policy.network_kwargs and run.device."
            ) from error
        timeout = math.inf if config.simulators.processes == 0 else config.simulators.timeout_seconds
        setup = Setup(spaces, {DEFAULT_POLICY: trainer}, Scoreboard(run.return_window, run.stop_at_return), timeout)
        master = TrainingMaster(*pipes, setup)
        resources.callback(master.stop)
        signals.check()

        # The saved config leaves out where it lies, so the folder can move and the file can start another run.
        text = dump_config(config.model_copy(update={"run": run.model_copy(update={"dir": None})}))
        folder = resources.enter_context(closing(RunFolder(run.dir, name, text)))
        model = f"{config.algorithm.name}, {config.policy.network} on {device}"
        layout = "" if config.policy.image_layout == "auto" else f" ({config.policy.image_layout})"
        seen = f"{spaces.observation.dtype}{list(spaces.observation.shape or ())}{layout}"
        display.training(Plan(folder.path, f"{model}, observing {seen}", run.steps, run.seconds, run.stop_at_return))
        recorder = Recorder(folder, display, setup, run, text)
        return Supervisor(config, setup, master, fleet, recorder, signals).run()


def _env_name(config: Config) -> str:
    env = config.env.id
    return env.rpartition("/")[2] if isinstance(env, str) and ":" in env else getattr(env, "__name__", str(env))
