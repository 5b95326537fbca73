"""What a run reads from its master and asks of it. Users subclass the master, so none of this lies on that class."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from simmaster.master.connection import Connection
from simmaster.master.master import SimulatorMaster
from simmaster.master.remote_hosts import RemoteHostHandler, refuse_remote_hosts
from simmaster.wire.endpoints import Pipes
from simmaster.wire.remote_messages import SimulatorStatus


class Controls:
    """Call `reserve`, `listen_privately` and `serve_remote_hosts` before the master starts, and the rest any time."""

    def __init__(self, master: SimulatorMaster) -> None:
        self._master, self._wire = master, master._wire
        self.pipes = self._wire.pipes
        """As they were bound."""
        self.run = self._wire.table.run
        """What the master calls itself."""
        self.env_states = self._wire.table.env_states
        self.env_params: dict[str, Any] = {}
        """As last set."""

    @property
    def last_tick(self) -> float:
        """It moves on at least once a second, unless a hook is stuck."""
        return self._wire.last_tick

    @property
    def clients(self) -> int:
        """How many there are now."""
        return len(self._wire.table.idents)

    @property
    def dropped_messages(self) -> int:
        """How many bad messages have come."""
        return self._wire.dropped

    def connections(self) -> list[Connection]:
        """The simulators that are here now."""
        return list(self._wire.table.connections.values())

    def reserve(self, names: Iterable[str]) -> None:
        """These are the run's own simulators."""
        self._wire.table.reserved = frozenset(name.encode() for name in names)

    def listen_privately(self, pipes: Pipes) -> Pipes:
        """Bind these too, for the run's own simulators, so that outside clients cannot crowd them out."""
        self._wire.listen_privately(pipes)
        return pipes

    def serve_remote_hosts(self, experiment: dict[str, Any] | str, first: int, stride: int) -> None:
        """Accept remote hosts, as `RemoteHostHandler` does. In place of the experiment, text is a reason to refuse."""
        if isinstance(experiment, str):
            refuse_remote_hosts(self._wire, experiment)
        else:
            RemoteHostHandler(self._wire, experiment, first, stride)

    def set_env_params(self, params: dict[str, Any]) -> None:
        """Send these to each simulator, present or to come."""
        self.env_params = params
        self._master.call_soon(partial(self._wire.table.set_params, params))

    def statuses(self, names: Iterable[str]) -> Mapping[str, SimulatorStatus]:
        """What the master has heard of these simulators."""
        return self._wire.roll.call(names)

    def dismiss(self, name: str, incarnation: int) -> None:
        """This simulator has ended."""
        self._master.call_soon(partial(self._wire.dismiss, name.encode(), incarnation, "it has ended"))
