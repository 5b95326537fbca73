"""Telling a client why its ZeroMQ handshake fails. ZeroMQ itself only retries, or gives up, in silence."""

import socket
from contextlib import suppress

import zmq

from simmaster.errors import ConfigError
from simmaster.wire.endpoints import Socket, host_and_port

_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_EVENTS = _FAILED | zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
# How a greeting begins in ZMTP 3 (rfc.zeromq.org/spec/23), and where the other side's names its mechanism.
_GREETING, _MECHANISM = b"\xff" + bytes(8) + b"\x7f\x03", slice(12, 32)
_GREETING_SECONDS = 2.0
_FAILURES_TO_BE_SURE = 3  # One may be a server that ended just then.


class Rejected(ConfigError):
    """The client's and the server's keys do not match, so retrying will not help."""


class NotAllowed(Rejected):
    """The server is the right one, but this key is not on its allow-list."""


class Monitor:
    """Detects failed handshakes and disconnections on a socket. Create it before the socket connects.

    Poll `events`, and then call `read`. `server` is the server's name in error messages.
    """

    def __init__(self, watched: Socket, server: str) -> None:
        from zmq.utils.monitor import recv_monitor_message  # It imports asyncio, which a local simulator never needs.

        self.events: Socket = watched.get_monitor_socket(_EVENTS)
        self._receive_event = recv_monitor_message
        self._server, self._has_keys = server, watched.mechanism == zmq.CURVE
        self._connected, self._failures = False, 0

    def read(self) -> bool:
        """Return whether a connection has broken since the last call. Raise `Rejected` if the keys do not match."""
        broken = False
        while self.events.poll(0):
            event = self._receive_event(self.events)
            kind, address = event["event"], event["endpoint"].decode()
            if kind == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected, self._failures = True, 0
            elif kind == zmq.EVENT_DISCONNECTED:
                broken, self._connected = broken or self._connected, False
            elif kind == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise NotAllowed(
                    f"{self._server} does not allow this key. Its allowed/ folder must hold this client's public key."
                )
            elif cause := self._diagnose(address):
                raise Rejected(f"{self._server} {cause}")
        return broken

    def _diagnose(self, address: str) -> str | None:
        if (mechanism := mechanism_at(address)) is None:
            return None
        if mechanism == b"CURVE" and not self._has_keys:
            return "needs keys. Give this client its folder from `simmaster keygen`, as --keys or keys=."
        if mechanism != b"CURVE" and self._has_keys:
            return "has no keys, so it could be anyone's. Give it keys too, or connect without."
        self._failures += 1
        if self._failures < _FAILURES_TO_BE_SURE:
            return None
        if self._has_keys:
            return "does not have the key in this client's master.key. Check the port, or copy its keys again."
        return "is a ZeroMQ socket of another kind. Check the port."


def mechanism_at(address: str) -> bytes | None:
    """Ask the ZeroMQ server at an address for its security mechanism. Return None if there is no such server."""
    with suppress(OSError, ValueError), socket.create_connection(host_and_port(address), _GREETING_SECONDS) as probe:
        probe.sendall(_GREETING)
        with probe.makefile("rb") as stream:
            if len(greeting := stream.read(_MECHANISM.stop)) == _MECHANISM.stop and greeting[0] == _GREETING[0]:
                return greeting[_MECHANISM].rstrip(b"\0")
    return None
