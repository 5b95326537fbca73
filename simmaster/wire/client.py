"""A simulator's two sockets: a PUSH that sends states to the master, and a DEALER that receives actions."""

import secrets
from typing import NamedTuple

import zmq

from simmaster.errors import SimmasterError
from simmaster.wire.endpoints import DONTWAIT, ROUTE_SEPARATOR, Pipes, Socket, connect, open_socket, send_frame
from simmaster.wire.handshakes import Monitor
from simmaster.wire.keys import ClientKeys


class Disconnected(SimmasterError):
    """A remote simulator's connection has broken."""


class MasterEndpoint(NamedTuple):
    pipes: Pipes
    keys: ClientKeys | None = None
    is_remote: bool = False
    """A connection may break while both ends live. Messages are lost then, so the simulator must start again."""


class ClientSockets:
    """A simulator's PUSH and DEALER sockets, closed with their context. The master need not be listening yet."""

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
        """Send a message on the PUSH socket, blocking while the master's queue is full."""
        self._send(self.push, message)

    def greet(self, message: bytes) -> None:
        """Send the opening `Hello` message on the DEALER socket, so that the master learns where to reply."""
        self._send(self.dealer, message)

    def receive(self, seconds: float) -> bytes | None:
        """Return the master's next message, or None if none comes within `seconds`."""
        ready = dict(self._poller.poll(int(seconds * 1000)))
        if len(ready) > (1 if self.dealer in ready else 0):  # A monitor has an event.
            self._check_monitors()
        return self.dealer.recv() if self.dealer in ready else None

    def _send(self, socket: Socket, message: bytes) -> None:
        """Block until the message is queued. Raise if the key is rejected meanwhile, since it then never would be."""
        while True:
            try:
                send_frame(socket, message, DONTWAIT)
                return
            except zmq.Again:
                self._check_monitors()
                socket.poll(100, zmq.POLLOUT)

    def _check_monitors(self) -> None:
        broken = [monitor.read() for monitor in self._monitors]
        if any(broken) and self._is_remote:
            raise Disconnected("its connection to the master broke.")


def open_dealer(context: zmq.Context[Socket], name: bytes, keys: ClientKeys | None) -> Socket:
    """Open a DEALER identified by `name`, plus with `keys` a random secret (see `master.sockets._Routes`)."""
    if keys is None:
        return open_socket(context, zmq.DEALER, identity=name)
    identity = name + ROUTE_SEPARATOR + secrets.token_hex(16).encode()
    return open_socket(context, zmq.DEALER, identity=identity, probe_router=1, **keys.options)
