"""Opening, binding and connecting ZeroMQ sockets, and the master's pair of addresses."""

import errno
import os
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, cast

import zmq
import zmq.backend

from simmaster.errors import ConfigError
from simmaster.wire.codec import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]

ROUTE_SEPARATOR = b"#"
"""With keys, this separates the ident from the secret in a DEALER's identity."""

DONTWAIT = int(zmq.DONTWAIT)  # A plain integer: pyzmq's flag types cost more than the calls that take them.
send_frame = zmq.backend.Socket.send  # Without the wrapper that only serves draft socket types.

_LONGEST_FOLDER = 70  # An ipc path has at most 103 bytes on macOS and 107 on Linux.
_SRCFD, _EVENTS, _POLLIN = int(zmq.SRCFD), int(zmq.EVENTS), int(zmq.POLLIN)


class Pipes(NamedTuple):
    """The addresses of the master's PULL socket (clients to server) and ROUTER socket (server to clients)."""

    c2s: str
    s2c: str


@contextmanager
def private_pipes() -> Iterator[Pipes]:
    """Yield ipc addresses in a new folder that only this user can enter, so that no other run can reach them."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_FOLDER:
        parent = "/tmp"
    with tempfile.TemporaryDirectory(prefix="simmaster-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Pipes(f"ipc://{folder}/c2s", f"ipc://{folder}/s2c")


def open_socket(context: zmq.Context[Socket], kind: int, **options: int | bytes) -> Socket:
    """Open a socket of type `kind`, and set its options now, since they have no effect after a bind or a connect."""
    opened = context.socket(kind)
    for name, value in {"linger": 0, "maxmsgsize": MAX_MESSAGE_BYTES, **options}.items():
        setattr(opened, name, value)
    return opened


def connect(client: Socket, address: str) -> None:
    """Connect a socket. IPv6 is enabled only for an IPv6 address, or `localhost` would miss an IPv4 server."""
    client.ipv6 = address.startswith("tcp://[")
    client.connect(address)


def bind(listener: Socket, address: str) -> str:
    """Bind a socket, and return its numeric address. A host's name is resolved first, which ZeroMQ would not do."""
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
    """Split `tcp://HOST:PORT` into (host, port) for Python's sockets. A missing port is a `ValueError`."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def has_message(receiver: Socket) -> bool:
    """Whether a message waits to be read. Asking costs a third as much as a `recv` that raises."""
    return bool(cast(int, receiver.get(_EVENTS)) & _POLLIN)


def connection_of(frame: zmq.Frame) -> int:
    """Return the file descriptor that a frame came in by, or -1 if it came from this process."""
    try:
        return int(frame.get(_SRCFD))
    except zmq.ZMQError:
        return -1


def _obstacle_at(path: str) -> str | None:
    """Return why binding an ipc path would destroy a file or a live socket there, or None if binding is safe."""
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
