"""`Controls`: the interface through which a training run configures and monitors its `SimulatorMaster`."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from simmaster.master.connection import Connection
from simmaster.master.master import SimulatorMaster
from simmaster.master.remote_hosts import RemoteHostHandler, refuse_remote_hosts
from simmaster.wire.endpoints import Pipes
from simmaster.wire.remote_messages import SimulatorStatus


class Controls:
    """Configures and monitors a master from the run's main thread, apart from the class that users subclass.

    Call `reserve`, `listen_privately` and `serve_remote_hosts` before the master starts.
    """

    def __init__(self, master: SimulatorMaster) -> None:
        self._master, self._server = master, master._wire
        self.pipes = self._server.sockets.pipes
        self.run = self._server.table.run
        self.env_states = self._server.table.env_states

    @property
    def last_tick(self) -> float:
        """The `time.monotonic()` at which the master last checked its timeouts. It stalls while a hook is stuck."""
        return self._server.last_tick

    @property
    def clients(self) -> int:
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
        """Also bind `pipes`, for the run's own simulators, with no limit on connections. Return `pipes`."""
        self._server.sockets.listen_privately(pipes)
        return pipes

    def serve_remote_hosts(self, experiment: dict[str, Any] | str, first: int, stride: int) -> None:
        """Let `simmaster simulate` hosts join, and send each `experiment`, the description of what to simulate.

        Their environments are numbered from `first`, `stride` apart. A str refuses them, and is sent as the reason.
        """
        if isinstance(experiment, str):
            refuse_remote_hosts(self._server, experiment)
        else:
            RemoteHostHandler(self._server, experiment, first, stride)

    def set_env_params(self, params: dict[str, Any]) -> None:
        self._master.call_soon(partial(self._server.table.set_params, params))

    def statuses(self, names: Iterable[str]) -> Mapping[str, SimulatorStatus]:
        return self._server.table.statuses(names)

    def dismiss(self, name: str, incarnation: int, was_killed: bool) -> None:
        """Have the master drop an ended simulator's connection. `incarnation` identifies which launch of it ended."""
        self._master.call_soon(partial(self._server.dismiss, name.encode(), incarnation, "it has ended", was_killed))
