"""Addresses, and sockets with the options that both sides rely on."""

import os
import socket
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


def bind(listener: Socket, address: str) -> str:
    """Listen, and give the address with its host and port as numbers. ZeroMQ itself binds to no host's name."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    numeric = address
    if address.startswith("tcp://") and host not in ("*", *(name for _, name in socket.if_nameindex())):
        with suppress(OSError, UnicodeError):
            numeric = f"tcp://{socket.gethostbyname(host)}:{port}"
    listener.tcp_keepalive = 1  # Or the connections of a machine that has vanished would stay for ever.
    try:
        listener.bind(numeric)
    except zmq.ZMQError as error:
        raise ConfigError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}.") from None
    return listener.getsockopt_string(zmq.LAST_ENDPOINT)
