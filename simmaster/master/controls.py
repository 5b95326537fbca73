"""What a run's main thread reads from its master and asks of it, kept off the class that users subclass."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from simmaster.master.connection import Connection
from simmaster.master.master import SimulatorMaster
from simmaster.master.remote_hosts import RemoteHostHandler, refuse_remote_hosts
from simmaster.wire.endpoints import Pipes
from simmaster.wire.remote_messages import SimulatorStatus


class Controls:
    """A run's handle on its master. Call `reserve`, `listen_privately` and `serve_remote_hosts` before that starts."""

    def __init__(self, master: SimulatorMaster) -> None:
        self._master, self._server = master, master._wire
        self.pipes = self._server.sockets.pipes
        self.run = self._server.table.run
        self.env_states = self._server.table.env_states
        self.env_params: dict[str, Any] = {}

    @property
    def last_tick(self) -> float:
        """When the master last checked its timeouts. A stuck hook holds this back."""
        return self._server.last_tick

    @property
    def clients(self) -> int:
        """The number of connected clients."""
        return len(self._server.table.idents)

    @property
    def dropped_messages(self) -> int:
        return self._server.dropped

    def connections(self) -> list[Connection]:
        return list(self._server.table.connections.values())

    def reserve(self, names: Iterable[str]) -> None:
        """Reserve the names of the run's own simulators, so that no outside client can take them."""
        self._server.table.reserved = frozenset(name.encode() for name in names)

    def listen_privately(self, pipes: Pipes) -> Pipes:
        """Bind addresses for the run's own simulators, which outside clients cannot crowd out."""
        self._server.sockets.listen_privately(pipes)
        return pipes

    def serve_remote_hosts(self, experiment: dict[str, Any] | str, first: int, stride: int) -> None:
        """Accept remote hosts and send them the experiment. If that is text, refuse them with it as the reason."""
        if isinstance(experiment, str):
            refuse_remote_hosts(self._server, experiment)
        else:
            RemoteHostHandler(self._server, experiment, first, stride)

    def set_env_params(self, params: dict[str, Any]) -> None:
        self.env_params = params
        self._master.call_soon(partial(self._server.table.set_params, params))

    def statuses(self, names: Iterable[str]) -> Mapping[str, SimulatorStatus]:
        return self._server.table.statuses(names)

    def dismiss(self, name: str, incarnation: int) -> None:
        """Tell the master that a simulator has ended, so that it drops the connection."""
        self._master.call_soon(partial(self._server.dismiss, name.encode(), incarnation, "it has ended"))
