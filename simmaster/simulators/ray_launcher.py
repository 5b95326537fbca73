"""`RayLauncher`: running simulators as Ray actors. Ray only schedules them, and their data goes over ZeroMQ."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from simmaster.errors import ConfigError
from simmaster.launch.countdown import Countdown
from simmaster.launch.pickling import import_path, pickle_for_child
from simmaster.simulators.launcher import Failure, Job, SimulatorFailure
from simmaster.simulators.ray_actor import SimulatorActor
from simmaster.simulators.ray_cluster import describe_loss
from simmaster.wire.client import MasterEndpoint
from simmaster.wire.keys import MasterKeys

_ANSWER_SECONDS = 5.0
_WARNING_SECONDS = 20.0
_CLOSING_SECONDS = 120.0


@dataclass
class _RayActor:
    handle: Any
    incarnation: int
    awaited: Any
    """The pending call, for its public key and then for its job."""
    key: bytes | None = None
    failure: Failure | None = None


class RayLauncher:
    """Runs each simulator on a free CPU of a Ray cluster. It raises if none gets a CPU for `patience` seconds.

    Ray's own restarts are not used: they would not be counted, nor change the incarnation (the restart number).
    """

    def __init__(self, jobs: Mapping[str, Job], keys: MasterKeys, host: str, patience: float) -> None:
        self.names = list(jobs)
        self.host: str | None = host
        try:
            self._jobs = {name: pickle_for_child(job) for name, job in jobs.items()}
        except Exception as error:
            raise ConfigError(f"what the simulators need cannot be sent to Ray's nodes: {error}.") from error
        self._keys, self._patience, self._actors = keys, patience, dict[str, _RayActor]()
        self._all_waiting, self._some_waiting = Countdown(patience), Countdown(_WARNING_SECONDS)
        self._has_warned = False
        self._kind = ray.remote(SimulatorActor).options(num_cpus=1, max_concurrency=3, scheduling_strategy="SPREAD")

    def launch(self, endpoint: MasterEndpoint) -> None:
        self._endpoint = MasterEndpoint(endpoint.pipes, is_remote=True)
        for name in self.names:
            self.start(name, 0)

    def start(self, name: str, incarnation: int) -> None:
        handle: Any = self._kind.remote()
        self._actors[name] = _RayActor(handle, incarnation, handle.public_key.remote())

    def work(self, seconds: float) -> None:
        time.sleep(seconds)
        names = {actor.awaited: name for name, actor in self._actors.items() if actor.failure is None}
        if names:
            answered, _ = ray.wait(list(names), num_returns=len(names), timeout=0)
            for call in answered:
                self._advance(names[call], self._actors[names[call]])
        self._check_queue()

    def is_queued(self, name: str) -> bool:
        return self._actors[name].key is None

    def failures(self) -> dict[str, Failure]:
        return {name: actor.failure for name, actor in self._actors.items() if actor.failure is not None}

    def stack(self, name: str) -> str:
        with suppress(RayError):
            return str(ray.get(self._actors[name].handle.stack.remote(), timeout=_ANSWER_SECONDS))
        return "(its node does not answer)"

    def stop(self, names: Iterable[str], seconds: float = _ANSWER_SECONDS) -> None:
        """End these simulators, which get `seconds` to close their environments."""
        actors = [self._actors.pop(name) for name in list(names)]
        if stopping := [actor.handle.stop.remote() for actor in actors if actor.key and actor.failure is None]:
            ray.wait(stopping, num_returns=len(stopping), timeout=seconds)
        for actor in actors:
            self._keys.own.discard(actor.key or b"")
            ray.kill(actor.handle)

    def close(self) -> None:
        with suppress(RayError):  # The whole cluster may have gone.
            self.stop(self._actors, _CLOSING_SECONDS)

    def _advance(self, name: str, actor: _RayActor) -> None:
        """Act on an actor's answer: allow its public key and start its job, or record why the job has ended."""
        try:
            answer = ray.get(actor.awaited)
        except RayError as error:
            actor.failure = Failure(describe_loss(error))
            return
        if actor.key is not None:
            actor.failure = Failure(*answer)
            return
        self._keys.own.add(answer)
        actor.key, path = answer, import_path()
        arguments = name, self._jobs[name], path, self._endpoint, self._keys.pair.public, actor.incarnation
        actor.awaited = actor.handle.run.remote(*arguments)

    def _check_queue(self) -> None:
        queued = sum(map(self.is_queued, self._actors))
        if queued < len(self.names):
            self._all_waiting = Countdown(self._patience)
        elif self._all_waiting.expired():
            raise SimulatorFailure(
                f"Ray has had no free CPU for any simulator for simulators.startup_seconds ({self._patience:g})."
            )
        if not queued:
            self._some_waiting, self._has_warned = Countdown(_WARNING_SECONDS), False
        elif not self._has_warned and self._some_waiting.expired():
            self._has_warned = True
            logging.getLogger("simmaster").warning(
                "%d of %d simulators wait for a free CPU on Ray.", queued, len(self.names)
            )
