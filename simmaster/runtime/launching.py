"""`launch_simulators`: the fast batched simulators, for any master."""

import logging
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any, Literal

from simmaster.config.loading import load_config
from simmaster.errors import ConfigError, RunError
from simmaster.files import FilePath
from simmaster.launch.limits import usable_cores
from simmaster.runtime.fleet import ProcessFleet, jobs_for
from simmaster.runtime.probing import find_cast
from simmaster.simulators.placement import placement_for
from simmaster.simulators.recipes import open_experiment
from simmaster.simulators.simulator import simulate
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import ClientKeys
from simmaster.wire.line import Uplink
from simmaster.wire.spaces import Spaces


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
    uplink = Uplink(Pipes(pipe_c2s, pipe_s2c), None if keys is None else ClientKeys.read(keys))
    prefix = f"local-{secrets.token_hex(2)}"  # Several launches may serve one master.
    with ExitStack() as resources:
        config, experiment = resources.enter_context(open_experiment(config, has_our_policy=False))
        config, cast = find_cast(config, experiment)
        jobs = jobs_for(simulate, replace(experiment, cast=cast), placement_for(config, usable_cores()), prefix)
        fleet = resources.enter_context(closing(ProcessFleet(jobs)))
        fleet.launch(uplink)
        failures: list[str] = []
        leaving = threading.Event()
        watcher = threading.Thread(
            target=_watch, args=(fleet, leaving, failures, on_failure), name="simmaster-watcher", daemon=True
        )
        watcher.start()
        try:
            yield cast.roles if len(cast.roles) > 1 else cast.spaces[cast.lead]
        finally:
            leaving.set()
            watcher.join()
    if failures:
        raise RunError(failures[0])


def _watch(
    fleet: ProcessFleet, leaving: threading.Event, failures: list[str], on_failure: Callable[[], object] | None
) -> None:
    while not leaving.wait(0.05):
        for name, (cause, _) in fleet.failures().items():
            failures.append(f"simulator {name} failed: {cause}")
            logging.getLogger("simmaster").error("%s", failures[0])
            if on_failure is not None:
                on_failure()
            return
