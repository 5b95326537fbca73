"""Choosing a run's fleet, by its launcher and its rank."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from simmaster.config.addresses import Address
from simmaster.config.loading import load_config
from simmaster.config.schema import Config
from simmaster.envs.from_config import open_experiment
from simmaster.envs.group import Experiment
from simmaster.errors import ConfigError, RunError
from simmaster.files import FilePath
from simmaster.launch.limits import usable_cores
from simmaster.launch.ranks import Rank
from simmaster.simulators.launcher import InlineLauncher, Launcher, ProcessLauncher, SimulatorFailure, Stepper, jobs_for
from simmaster.simulators.loop import Simulator, simulate
from simmaster.simulators.placement import Groups, placement_for
from simmaster.simulators.probing import find_policy_mapping
from simmaster.simulators.ray_cluster import open_cluster
from simmaster.spaces.description import Spaces
from simmaster.wire.client import MasterEndpoint
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import ClientKeys, MasterKeys


class Staff(NamedTuple):
    """One rank's simulators, which have yet to start."""

    launcher: Launcher
    keys: MasterKeys | None
    host: str | None = None
    """This machine as they reach it, if they may be on others."""

    def launch(self, pipes: Pipes) -> None:
        """For the master that listens at `pipes`, or will."""
        if pipes.c2s.startswith("tcp://") and (address := Address.parse(pipes.c2s)).is_everywhere:
            pipes = Pipes(*address._replace(host=self.host or address.local.host).pair)
        try:
            self.launcher.launch(
                MasterEndpoint(pipes, self.keys.for_own_client() if self.keys and not self.host else None)
            )
        except SimulatorFailure as failure:
            raise ConfigError(str(failure)) from failure.__cause__


@contextmanager
def open_staff(config: Config, experiment: Experiment | None, keys: MasterKeys | None, rank: Rank) -> Iterator[Staff]:
    """They end with the block."""
    share, prefix = rank.share(config), "local" + f"-{rank.number}" * (rank.of > 1)
    settings, host = share.simulators, None
    with ExitStack() as resources:
        if experiment is None or settings.launcher == "none":
            yield Staff(ProcessLauncher({}), keys)
            return
        kind, entry, work = _occupation(config, experiment)
        if settings.launcher == "ray":
            host, cpus = resources.enter_context(open_cluster(settings, rank))
            from simmaster.simulators.ray_launcher import RayLauncher

            assert keys is not None
            placement = _placement(share, cpus + (not config.evolves), rank)  # No CPU is kept for the master there.
            launcher: Launcher = RayLauncher(jobs_for(entry, work, placement, prefix), keys, settings.startup_seconds)
        elif settings.processes == 0:
            launcher = InlineLauncher(kind, work, _placement(share, rank.cores, rank)[0], prefix)
        else:
            launcher = ProcessLauncher(jobs_for(entry, work, _placement(share, rank.cores, rank), prefix))
        yield Staff(resources.enter_context(closing(launcher)), keys, host)


def describe_staff(config: Config, rank: Rank) -> str:
    """The whole run's, in a few words."""
    settings, ranks = config.simulators, f", on each of {rank.of} ranks" * (rank.of > 1)
    if settings.launcher == "none":
        return f"a master for outside simulators{ranks}"
    share = rank.share(config)
    count = len(placement_for(share, rank.cores))
    where = (
        f"in {count} {'worker' if config.evolves else 'simulator'} process{'es' * (count > 1)}"
        if settings.processes
        else "in this process"
    )
    return f"{share.env.count} × {config.env.name} {'on Ray' if settings.launcher == 'ray' else where}{ranks}"


def _occupation(config: Config, experiment: Experiment) -> tuple[Callable[..., Stepper], Callable[..., None], object]:
    """The class, the job of a process that holds one, and what both are given."""
    if not config.evolves:
        return Simulator, simulate, experiment
    from simmaster.finite_differences.plan import WorkerPlan  # Here, since they import torch.
    from simmaster.finite_differences.worker import Worker, work

    return Worker, work, WorkerPlan.of(config, experiment)


def _placement(share: Config, cores: int, rank: Rank) -> list[Groups]:
    """No two ranks' environments have the same number."""
    first = rank.number * share.env.count
    return [[[first + number for number in group] for group in groups] for groups in placement_for(share, cores)]


@contextmanager
def launch_simulators(
    env: str | Callable[..., Any] | Mapping[str, Any],
    count: int,
    pipe_c2s: str,
    pipe_s2c: str,
    *,
    processes: int | Literal["auto"] = "auto",
    seed: int = 0,
    keys: FilePath | None = None,
    on_failure: Callable[[], object] | None = None,
) -> Iterator[Spaces | dict[str, Spaces]]:
    """Run `count` environments for the master at the two addresses, until the block ends.

    `env` is anything that `env.id` takes, or a dict with the keys of `env:`. It gives the spaces, as
    `(observation, action)`; or if its agents' differ, such a pair for each `Batch.policy`.
    A simulator's failure is logged at once, and raised when the block ends.
    `on_failure` is called at once too, on another thread: pass `master.stop`, or `master.join()` would wait for ever.
    `keys` is a folder from `simmaster keygen`, for a master that has keys.
    """
    section = env if isinstance(env, Mapping) else {"id": env}
    config = load_config({"env": {**section, "count": count}, "simulators.processes": processes, "run.seed": seed})
    if config.simulators.processes == 0:
        raise ConfigError("launch_simulators needs at least one process.")
    endpoint = MasterEndpoint(Pipes(pipe_c2s, pipe_s2c), None if keys is None else ClientKeys.read(keys))
    prefix = f"local-{secrets.token_hex(2)}"  # Several launches may serve one master.
    with ExitStack() as resources:
        config, experiment = resources.enter_context(open_experiment(config, has_our_policy=False))
        config, mapping = find_policy_mapping(config, experiment)
        jobs = jobs_for(simulate, replace(experiment, mapping=mapping), placement_for(config, usable_cores()), prefix)
        launcher = resources.enter_context(closing(ProcessLauncher(jobs)))
        launcher.launch(endpoint)
        failures: list[str] = []
        leaving = threading.Event()
        watcher = threading.Thread(
            target=_watch, args=(launcher, leaving, failures, on_failure), name="simmaster-watcher", daemon=True
        )
        watcher.start()
        try:
            yield mapping.roles if len(mapping.roles) > 1 else mapping.spaces[mapping.lead]
        finally:
            leaving.set()
            watcher.join()
    if failures:
        raise RunError(failures[0])


def _watch(
    launcher: ProcessLauncher, leaving: threading.Event, failures: list[str], on_failure: Callable[[], object] | None
) -> None:
    while not leaving.wait(0.05):
        for name, (cause, _) in launcher.failures().items():
            failures.append(f"simulator {name} failed: {cause}")
            logging.getLogger("simmaster").error("%s", failures[0])
            if on_failure is not None:
                on_failure()
            return
