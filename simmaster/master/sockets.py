"""The master's PULL and ROUTER. One thread uses them; any thread may `wake` it."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import zmq

from simmaster.errors import ConfigError
from simmaster.wire.endpoints import Pipes, open_socket

_HIGH_WATER_MARK = 64  # Messages for each peer. Its groups have one request outstanding each.
_MOST_A_TURN = 1024


class MasterSockets:
    """Binds both addresses when constructed."""

    def __init__(self, pipes: Pipes) -> None:
        self.drained = True
        """Whether the last `receive` left nothing waiting."""
        self._context: zmq.Context[Any] = zmq.Context()
        self._pull = open_socket(self._context, zmq.PULL, rcvhwm=_HIGH_WATER_MARK)
        # Without handover, a simulator that restarts under its old name would be ignored.
        self._router = open_socket(self._context, zmq.ROUTER, rcvhwm=_HIGH_WATER_MARK, router_handover=1)
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._poller = zmq.Poller()
        for source in (self._pull, self._router, self._woken.fileno()):
            self._poller.register(source, zmq.POLLIN)
        for listener, address in zip((self._pull, self._router), pipes, strict=True):
            try:
                listener.bind(address)
            except zmq.ZMQError as error:
                self.close()
                raise ConfigError(f"the master cannot listen on {address}: {zmq.strerror(error.errno or 0)}.") from None

    def receive(self, seconds: float) -> Iterator[tuple[bytes | None, bytes]]:
        """Wait up to `seconds`, then give (sender, message) for all that waits. PUSH has no sender."""
        ready = dict(self._poller.poll(int(seconds * 1000)))
        self.drained = True
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        if self._router in ready:
            sender, *frames = self._router.recv_multipart()
            yield sender, b"".join(frames)
        if self._pull in ready:
            for _ in range(_MOST_A_TURN):
                try:
                    message = self._pull.recv(zmq.DONTWAIT)
                except zmq.Again:
                    return
                yield None, message
            self.drained = False

    def send(self, peer: bytes, message: bytes) -> None:
        """Never blocks. A peer that has gone gets nothing, and its deadline deals with it."""
        self._router.send(peer, zmq.SNDMORE)
        self._router.send(message)

    def wake(self) -> None:
        """End the current wait."""
        with suppress(OSError):  # Full means that it will wake anyway; closed, that it has stopped.
            self._waker.send(b"!")

    def close(self) -> None:
        """Free both addresses."""
        self._context.destroy()
        self._woken.close()
        self._waker.close()
