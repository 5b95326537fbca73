"""Keeping a run's own simulators going: noticing each failure, and replacing the process."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from simmaster.config.schema import Config
from simmaster.launch.countdown import Countdown
from simmaster.master.batched_peer import BatchedPeer
from simmaster.master.peer import Peer
from simmaster.runtime.fleet import ProcessFleet
from simmaster.runtime.restarts import Restarts
from simmaster.training.master import TrainingMaster


@dataclass
class _Life:
    """One incarnation of a simulator."""

    incarnation: int
    startup: Countdown
    peer: BatchedPeer | None = None
    """Once it has said hello."""


class Keeper:
    """Used by the caller's thread. The master goes on serving the other simulators whatever it waits for."""

    def __init__(self, fleet: ProcessFleet, master: TrainingMaster, config: Config, restarts: Restarts) -> None:
        self._fleet, self._master, self._restarts = fleet, master, restarts
        self._settings, self._segment_steps = config.simulators, config.algorithm.segment_steps
        self._lives = {name: _Life(0, Countdown(self._settings.startup_seconds)) for name in fleet.names}
        self._due: dict[str, tuple[float, int]] = {}  # When each of the others starts again, and as which incarnation.
        self._lost: deque[tuple[BatchedPeer, str]] = deque()
        master._exchange.table.reserved = frozenset(name.encode() for name in fleet.names)
        master._is_supervised = self._claim

    def tick(self, check: Callable[[], None]) -> None:
        """Deal with any failures. `check` comes first, and may raise: a scheduler signals a whole job at once."""
        failures = self._find_failures()
        check()
        lives = {name: self._lives.pop(name) for name in failures}
        for name, life in lives.items():
            if life.peer is not None:
                self._master.call_soon(partial(self._master._exchange.dismiss, life.peer))
            completed = life.peer is not None and life.peer.steps >= self._segment_steps
            self._plan_restart(name, life.incarnation, failures[name], completed)
        self._fleet.stop(failures)
        for name, (when, incarnation) in list(self._due.items()):
            if when <= time.monotonic():
                self._restart(name, incarnation)

    def _plan_restart(self, name: str, incarnation: int, cause: str, made_progress: bool) -> None:
        pause = self._restarts.allow(f"simulator {name}", cause, made_progress)
        self._due[name] = time.monotonic() + pause, incarnation + 1

    def _restart(self, name: str, incarnation: int) -> None:
        try:
            self._fleet.start(name, incarnation)
        except OSError as error:  # The machine may be short of memory or processes only for a moment.
            self._plan_restart(name, incarnation, f"it could not be started: {error.strerror}", False)
        else:
            del self._due[name]
            self._lives[name] = _Life(incarnation, Countdown(self._settings.startup_seconds))

    def _find_failures(self) -> dict[str, str]:
        failures, silent = self._fleet.failures(), {}
        while self._lost:
            peer, reason = self._lost.popleft()
            if (life := self._lives.get(name := peer.name.decode())) and life.incarnation == peer.incarnation:
                life.peer, silent[name] = peer, f"{reason} (simulators.timeout_seconds)"
        limit = self._settings.startup_seconds
        for name, life in self._lives.items():
            found = self._master._exchange.table.peers.get(name.encode())
            if isinstance(found, BatchedPeer) and found.incarnation == life.incarnation:
                life.peer = found
            elif life.peer is None and life.startup.expired():
                silent[name] = f"it did not start within simulators.startup_seconds ({limit:g})"
        for name in silent.keys() - failures.keys():
            failures[name] = f"{silent[name]}. It is here:\n{self._fleet.whereabouts(name)}"
        return failures

    def _claim(self, peer: Peer, reason: str) -> bool:
        """Called on the master's thread when it loses a simulator. Outside ones may come and go."""
        if ours := peer.name in self._master._exchange.table.reserved:
            assert isinstance(peer, BatchedPeer)
            self._lost.append((peer, reason))
        return ours
