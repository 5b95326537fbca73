"""Addresses, and sockets with the options that both sides rely on."""

import errno
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import zmq

from simmaster.errors import ConfigError
from simmaster.wire.codec import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]

ROUTE_SEPARATOR = b"#"
"""With keys, it stands between the ident and the secret in a DEALER's identity."""

_LONGEST_FOLDER = 70  # An ipc path has at most 103 bytes on macOS and 107 on Linux.
_SRCFD = int(zmq.SRCFD)


class Pipes(NamedTuple):
    """The master's two addresses."""

    c2s: str
    """Its PULL socket: clients to server."""
    s2c: str
    """Its ROUTER socket: server to clients."""


@contextmanager
def private_pipes() -> Iterator[Pipes]:
    """Addresses in a new folder that only this user can enter, so that no other run can take or reach them."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_FOLDER:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(prefix="simmaster-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Pipes(f"ipc://{folder}/c2s", f"ipc://{folder}/s2c")


def open_socket(context: zmq.Context[Socket], kind: int, **options: int | bytes) -> Socket:
    """A socket that is ready to bind or connect: options set after that would have no effect."""
    opened = context.socket(kind)
    for name, value in {"linger": 0, "maxmsgsize": MAX_MESSAGE_BYTES, **options}.items():
        setattr(opened, name, value)
    return opened


def connect(client: Socket, address: str) -> None:
    """Connect a socket. Only an IPv6 address turns IPv6 on, since with it `localhost` would miss an IPv4 server."""
    client.ipv6 = address.startswith("tcp://[")
    client.connect(address)


def bind(listener: Socket, address: str) -> str:
    """Listen, and give the address with its host and port as numbers. ZeroMQ itself binds to no host's name."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    numeric = address
    listener.ipv6 = is_ipv6 = address.startswith("tcp://[")
    if address.startswith("ipc://") and (obstacle := _obstacle_at(address.removeprefix("ipc://"))):
        raise ConfigError(f"cannot listen on {address}: {obstacle}. Choose another path.")
    if address.startswith("tcp://") and not is_ipv6 and host not in ("*", *dict(socket.if_nameindex()).values()):
        with suppress(OSError, UnicodeError):
            numeric = f"tcp://{socket.gethostbyname(host)}:{port}"
    listener.tcp_keepalive = 1  # Or the connections of a machine that has vanished would stay for ever.
    try:
        listener.bind(numeric)
    except zmq.ZMQError as error:
        raise ConfigError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}.") from None
    return listener.getsockopt_string(zmq.LAST_ENDPOINT)


def host_and_port(address: str) -> tuple[str, int]:
    """A TCP address as Python's sockets take it. One with no port is a `ValueError`."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def connection_of(frame: zmq.Frame) -> int:
    """The file descriptor that a frame came in by, or -1 if it came from this process."""
    try:
        return int(frame.get(_SRCFD))
    except zmq.ZMQError:
        return -1


def _obstacle_at(path: str) -> str | None:
    """Why a path must not be bound. ZeroMQ would delete whatever is there, but only a dead server's socket may go."""
    try:
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            return "there is a file at that path, which is not a socket"
    except OSError:  # Nothing is there, or binding will fail too and say why.
        return None
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) in (errno.ECONNREFUSED, errno.ENOENT):
            return None
    return "the address is already in use, by a master or another program that is still running"
