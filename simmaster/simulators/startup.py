"""Choosing a run's launcher (processes, inline or Ray) from its config, and `launch_simulators` for users' masters."""

import logging
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, Literal

from simmaster.config.addresses import Address
from simmaster.config.loading import load_config
from simmaster.config.schema import Config
from simmaster.envs.from_config import open_experiment
from simmaster.envs.group import Experiment
from simmaster.errors import ConfigError, RunError
from simmaster.files import FilePath
from simmaster.launch.ranks import Rank
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import InlineLauncher, Launcher, ProcessLauncher, SimulatorFailure, jobs_for
from simmaster.simulators.loop import simulate
from simmaster.simulators.placement import Placement, placement_for
from simmaster.simulators.probing import probe_environment
from simmaster.simulators.ray_cluster import Cluster
from simmaster.spaces.description import Spaces
from simmaster.wire.client import MasterEndpoint
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import ClientKeys, MasterKeys


def build_launcher(
    config: Config,
    experiment: Experiment | None,
    placement: Placement,
    rank: Rank,
    cluster: Cluster | None,
    keys: MasterKeys | None,
) -> Launcher:
    """Build the launcher of this rank's simulators, to pass to `start_simulators`. The caller must close it."""
    if experiment is None or not placement.simulators:
        return ProcessLauncher({})
    prefix = f"local-{rank.number}" if rank.of > 1 else "local"
    stepper, entry, work = simulator_kind(config).program(config, experiment)
    if config.simulators.processes == 0:
        return InlineLauncher(stepper, work, placement.simulators[0], prefix)
    jobs = jobs_for(entry, work, placement.simulators, prefix)
    if cluster is None:
        return ProcessLauncher(jobs)
    from simmaster.simulators.ray_launcher import RayLauncher

    assert keys is not None
    return RayLauncher(jobs, keys, cluster.host, config.simulators.startup_seconds)


def start_simulators(launcher: Launcher, pipes: Pipes, keys: MasterKeys | None) -> None:
    """Start a run's simulators, for the master that listens at `pipes` or soon will."""
    if pipes.c2s.startswith("tcp://") and (address := Address.parse(pipes.c2s)).is_everywhere:
        pipes = Pipes(*address._replace(host=launcher.host or address.local.host).pair)
    try:
        launcher.launch(MasterEndpoint(pipes, keys.for_own_client() if keys and not launcher.host else None))
    except SimulatorFailure as failure:
        raise ConfigError(str(failure)) from failure.__cause__


def describe_environments(config: Config, rank: Rank) -> str:
    """Return a summary for the display, such as "16 × CartPole-v1"."""
    ranks = f", on each of {rank.of} ranks" if rank.of > 1 else ""
    if config.simulators.launcher == "none":
        return f"a master for outside simulators{ranks}"
    return f"{rank.share(config).env.count} × {config.env.name}{ranks}"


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

    `env` is anything that `env.id` takes, or a dict with the keys of `env:`. The block receives the spaces as
    `(observation, action)` or, if the agents' spaces differ, a dict with such a pair for each `Batch.policy`.
    A simulator's failure is logged at once, and raised when the block ends.
    `on_failure` is called at once too, on another thread: pass `master.stop`, or `master.join()` would wait for ever.
    `keys` is a folder from `simmaster keygen`, for a master that has keys.
    """
    section = env if isinstance(env, Mapping) else {"id": env}
    run = {"seed": seed, "steps": sys.maxsize}  # They step for as long as the caller likes.
    config = load_config({"env": {**section, "count": count}, "simulators.processes": processes, "run": run})
    if config.simulators.processes == 0:
        raise ConfigError("launch_simulators needs at least one process.")
    endpoint = MasterEndpoint(Pipes(pipe_c2s, pipe_s2c), None if keys is None else ClientKeys.read(keys))
    prefix = f"local-{secrets.token_hex(2)}"  # Several launches may serve one master.
    with ExitStack() as resources:
        config, experiment = resources.enter_context(open_experiment(config, has_our_policy=False))
        if config.env.tensor is True:
            raise ConfigError("launch_simulators cannot run a tensor environment, whose steps pass through no master.")
        config, mapping, timing = probe_environment(config, experiment)
        placement = placement_for(config, mapping, timing, Rank())
        jobs = jobs_for(simulate, replace(experiment, mapping=mapping), placement.simulators, prefix)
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
        for name, failure in launcher.failures().items():
            failures.append(f"simulator {name} failed: {failure.cause}")
            logging.getLogger("simmaster").error("%s", failures[0])
            if on_failure is not None:
                on_failure()
            return
