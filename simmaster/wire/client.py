"""A simulator's end of the wire."""

import secrets
from typing import NamedTuple

import zmq

from simmaster.errors import SimmasterError
from simmaster.wire.endpoints import ROUTE_SEPARATOR, Pipes, Socket, connect, open_socket
from simmaster.wire.handshakes import Monitor
from simmaster.wire.keys import ClientKeys

_DONTWAIT = int(zmq.DONTWAIT)


class Disconnected(SimmasterError):
    """A remote simulator's connection has broken."""


class MasterEndpoint(NamedTuple):
    """How to reach a master."""

    pipes: Pipes
    keys: ClientKeys | None = None
    is_remote: bool = False
    """A connection may break while both ends live. Messages are lost then, so the simulator must start again."""


class ClientSockets:
    """A PUSH and a DEALER, which last as long as their context. The master need not be listening yet."""

    def __init__(self, context: zmq.Context[Socket], endpoint: MasterEndpoint, name: bytes) -> None:
        self.push = open_socket(context, zmq.PUSH, **endpoint.keys.options if endpoint.keys else {})
        self.dealer = open_dealer(context, name, endpoint.keys)
        self._is_remote, self._poller, self._monitors = endpoint.is_remote, zmq.Poller(), list[Monitor]()
        self._poller.register(self.dealer, zmq.POLLIN)
        for socket, address in zip((self.push, self.dealer), endpoint.pipes, strict=True):
            if address.startswith("tcp://"):
                self._monitors.append(Monitor(socket, f"the master at {endpoint.pipes.c2s}"))
                self._poller.register(self._monitors[-1].events, zmq.POLLIN)
            connect(socket, address)

    def send(self, message: bytes) -> None:
        """Push a message. It waits while the master's queue is full."""
        self._send(self.push, message)

    def greet(self, message: bytes) -> None:
        """Send a hello. It goes by the DEALER, so that the master learns the way back."""
        self._send(self.dealer, message)

    def receive(self, seconds: float) -> bytes | None:
        """The master's next message, if it comes in time."""
        ready = dict(self._poller.poll(int(seconds * 1000)))
        if len(ready) > (self.dealer in ready):
            self._check()
        return self.dealer.recv() if self.dealer in ready else None

    def _send(self, socket: Socket, message: bytes) -> None:
        """A socket that has been turned away takes nothing, so this may be where that shows."""
        while True:
            try:
                socket.send(message, _DONTWAIT)
                return
            except zmq.Again:
                self._check()
                socket.poll(100, zmq.POLLOUT)

    def _check(self) -> None:
        if any([monitor.read() for monitor in self._monitors]) and self._is_remote:  # noqa: C419 (read them all)
            raise Disconnected("its connection to the master broke.")


def open_dealer(context: zmq.Context[Socket], name: bytes, keys: ClientKeys | None) -> Socket:
    """With keys its identity ends in a secret, which it shows at each connection: see `master/routes.py`."""
    if keys is None:
        return open_socket(context, zmq.DEALER, identity=name)
    identity = name + ROUTE_SEPARATOR + secrets.token_hex(16).encode()
    return open_socket(context, zmq.DEALER, identity=identity, probe_router=1, **keys.options)
