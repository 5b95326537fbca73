"""Addresses, and sockets with the options that both sides rely on."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import zmq

from simmaster.wire.codec import MAX_MESSAGE_BYTES

Socket = zmq.Socket[bytes]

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
    socket = context.socket(kind)
    for name, value in {"linger": 0, "maxmsgsize": MAX_MESSAGE_BYTES, **options}.items():
        setattr(socket, name, value)
    return socket


def connect(context: zmq.Context[Socket], pipes: Pipes, identity: bytes) -> tuple[Socket, Socket]:
    """A simulator's PUSH and DEALER. The master need not be listening yet."""
    push = open_socket(context, zmq.PUSH)
    dealer = open_socket(context, zmq.DEALER, identity=identity)
    push.connect(pipes.c2s)
    dealer.connect(pipes.s2c)
    return push, dealer
