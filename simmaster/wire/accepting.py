"""Pausing and resuming ZeroMQ's acceptance of new connections at a listening socket.

ZeroMQ has no such option. But it accepts one connection each time that epoll reports the socket, so the socket's entry
in ZeroMQ's epoll set decides: it can report always, once, or never. Meanwhile connections wait in the kernel's queue,
where they take no descriptor. On a system that does not show its epoll sets under /proc, all are accepted.
"""

import ctypes
import os
import platform
import re
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_EPOLL_CTL_MOD, _EPOLLONESHOT = 3, 1 << 30
ALL, ONE, NONE = select.POLLIN, select.POLLIN | _EPOLLONESHOT, 0  # As epoll event masks.
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")  # C packs it only there.
_EPOLL_LINE = re.compile(r"^tfd: *(\d+) .*data: *(\w+) .*ino:(\w+)", re.MULTILINE)
_REGISTRATION_SECONDS = 5.0
_libc = ctypes.CDLL(None)


class _EpollEntry(NamedTuple):
    epoll: int
    descriptor: int
    inode: int
    data: int
    """What the set's owner gets back with each event. A change to the entry must repeat it."""


class AcceptControl:
    """Controls whether ZeroMQ accepts connections at a socket that it has just bound. At first it accepts none."""

    def __init__(self, descriptor: int) -> None:
        with borrowed(descriptor) as listener:
            self.family, self._address = listener.family, listener.getsockname()
        self._entry = _find_entry(descriptor)
        self.accept(NONE)

    def accept(self, how_many: int) -> None:
        """Let ZeroMQ accept `ALL` connections, only the next `ONE`, or `NONE`."""
        if (entry := self._entry) is not None:
            _libc.epoll_ctl(entry.epoll, _EPOLL_CTL_MOD, entry.descriptor, _EPOLL_EVENT.pack(how_many, entry.data))

    def has_accepted(self, connection: socket.socket) -> bool:
        if connection.family != self.family:
            return False
        address = connection.getsockname()
        return bool(address == self._address if self.family == socket.AF_UNIX else address[1] == self._address[1])


@contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Wrap one of ZeroMQ's descriptors in a Python socket, and leave it open afterwards."""
    wrapper = socket.socket(fileno=descriptor)
    try:
        yield wrapper
    finally:
        wrapper.detach()


def _find_entry(descriptor: int) -> _EpollEntry | None:
    """Wait for a listening socket's epoll entry, which ZeroMQ's thread adds just after the socket is bound."""
    inode, deadline = os.fstat(descriptor).st_ino, time.monotonic() + _REGISTRATION_SECONDS
    while (entries := list(_epoll_entries())) and time.monotonic() < deadline:
        for entry in entries:
            if (entry.descriptor, entry.inode) == (descriptor, inode):
                return entry
        time.sleep(0.001)
    return None


def _epoll_entries() -> Iterator[_EpollEntry]:
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # It has just been closed.
            if link.readlink().name == "anon_inode:[eventpoll]":
                for descriptor, data, inode in _EPOLL_LINE.findall(Path("/proc/self/fdinfo", link.name).read_text()):
                    yield _EpollEntry(int(link.name), int(descriptor), int(inode, 16), int(data, 16))
