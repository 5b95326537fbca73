"""A thread that limits a server's connections, so that they cannot use up its file descriptors.

Left alone, ZeroMQ accepts every connection, before it knows whose it is. So a thread follows the connections through
socket monitors. When descriptors run short it lets new ones in one at a time, closes those that have not finished a
handshake, and at last makes newcomers wait. The process can then always open its files and start its children.

ZeroMQ has no option to pause accepting. But it accepts one connection each time that epoll reports the socket, so the
socket's entry in its epoll set decides: it can report always, once, or never. Meanwhile connections wait in the
kernel's queue and take no descriptor. On a system that does not show its epoll sets under /proc, all are accepted.
"""

import ctypes
import logging
import os
import platform
import re
import select
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import zmq

from simmaster.wire.auth import KeyAuthenticator
from simmaster.wire.endpoints import Socket, bind
from simmaster.wire.file_limit import raise_file_limit

_EPOLL_CTL_MOD, _EPOLLONESHOT = 3, 1 << 30
ALL, ONE, NONE = select.POLLIN, select.POLLIN | _EPOLLONESHOT, 0  # As epoll event masks.
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "@IQ")  # C packs it only there.
_EPOLL_LINE = re.compile(r"^tfd: *(\d+) .*data: *(\w+) .*ino:(\w+)", re.MULTILINE)
_REGISTRATION_SECONDS = 5.0
_libc = ctypes.CDLL(None)
_EVENTS = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
_EVENT = struct.Struct("=HI")  # Its kind, and a file descriptor.
_PLENTY = 8192  # With this many to spare, no burst can use them up before the thread has looked again.
_ROUND_SECONDS = 0.25
_HANDSHAKE_SECONDS = 0.5  # However crowded the server is, a connection gets this long.
_REVIEW_SECONDS = 1.0
_BYTES_ACKED = struct.Struct("=120xQ")  # `tcpi_bytes_acked`, in Linux's `struct tcp_info`.
_GREETING_BYTES, _CURVE_WELCOME_BYTES = 64, 170  # All that ZeroMQ sends to a client that it has not yet admitted.
_log = logging.getLogger("simmaster")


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

    def accept(self, events: int) -> None:
        """Let ZeroMQ accept `ALL` connections, only the next `ONE`, or `NONE`."""
        if (entry := self._entry) is not None:
            _libc.epoll_ctl(entry.epoll, _EPOLL_CTL_MOD, entry.descriptor, _EPOLL_EVENT.pack(events, entry.data))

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


class ConnectionLimiter:
    """Binds sockets, and limits their connections from a background thread. Close it before closing the sockets.

    With `auth`, it also closes the connections of any key that is taken off the allow-list.
    """

    def __init__(self, listeners: Sequence[Socket], addresses: Sequence[str], auth: KeyAuthenticator | None) -> None:
        self._auth, self._closing, self._has_warned = auth, False, False
        self._listeners: dict[bytes, AcceptControl] = {}  # By address.
        self._connections: dict[int, AcceptControl] = {}  # By descriptor.
        self._unverified: dict[int, float] = {}  # When each came whose handshake may be unfinished, in order.
        self._limit, self._room = raise_file_limit(), 0
        self._poller = zmq.Poller()
        self.addresses: list[str] = []  # As they were bound.
        with ExitStack() as resources:
            woken, self._waker = map(resources.enter_context, socket.socketpair())
            self._poller.register(woken.fileno(), zmq.POLLIN)
            self._monitors = [resources.enter_context(_monitored(listener)) for listener in listeners]
            for listener, address, monitor in zip(listeners, addresses, self._monitors, strict=True):
                listener.backlog = socket.SOMAXCONN
                self.addresses.append(bind(listener, address))
                self._poller.register(monitor, zmq.POLLIN)
                if not address.startswith("inproc://"):
                    _, descriptor, endpoint = _next_event(monitor)
                    self._listeners[endpoint] = AcceptControl(descriptor)
            self.thread = threading.Thread(target=self._watch, name="simmaster-limiter", daemon=True)
            self.thread.start()
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._closing = True
        self._waker.send(b"!")
        self.thread.join()
        self._resources.close()

    def _watch(self) -> None:
        next_count = next_review = 0.0
        while not self._closing:
            self._read_events()
            if (now := time.monotonic()) >= next_count:
                next_count = now + _ROUND_SECONDS
                self._count_room()
            if self._auth is not None and now >= next_review:
                next_review = now + _REVIEW_SECONDS
                for descriptor in self._auth.review():
                    self._disconnect(descriptor)
            self._close_unverified(now)
            self._update_accepting()
            self._poller.poll(int(_ROUND_SECONDS * 1000))

    def _read_events(self) -> None:
        for monitor in self._monitors:
            while monitor.poll(0):
                kind, descriptor, endpoint = _next_event(monitor)
                control = self._listeners.get(endpoint)
                if control is not None and kind == zmq.EVENT_ACCEPTED:
                    self._forget(descriptor)  # Another monitor may have yet to report the end of its last use.
                    self._connections[descriptor] = control
                    if control.family != socket.AF_UNIX:
                        self._unverified[descriptor] = time.monotonic()
                elif control is not None and self._connections.get(descriptor) is control:
                    self._forget(descriptor)
                    if self._auth is not None:
                        self._auth.forget(descriptor)

    def _count_room(self) -> None:
        """Recompute the most connections allowed, leaving an eighth of the file descriptors free for other uses."""
        self._limit, self._room = raise_file_limit(), 0
        with suppress(OSError):  # Counting them takes one.
            others = len(os.listdir("/dev/fd")) - len(self._connections)  # noqa: PTH208
            self._room = self._limit - self._limit // 8 - others

    @property
    def _spare(self) -> int:
        """How many more connections may be accepted. Unfinished handshakes may use only half of the descriptors."""
        return min(self._room - len(self._connections), self._limit // 2 - len(self._unverified))

    def _close_unverified(self, now: float) -> None:
        """While there is no room, close the connections that have gone longest without finishing a handshake."""
        while self._unverified and self._spare <= 0:
            descriptor, since = next(iter(self._unverified.items()))
            if self._handshake_done(descriptor):
                del self._unverified[descriptor]
            elif now - since > _HANDSHAKE_SECONDS:
                self._disconnect(descriptor)
            else:
                return

    def _update_accepting(self) -> None:
        spare = self._spare
        for control in self._listeners.values():
            control.accept(ALL if spare > _PLENTY else ONE if spare > 0 else NONE)
        if spare <= 0 and not self._unverified and not self._has_warned:
            self._has_warned = True
            count, advice = len(self._connections), "Raise `ulimit -Hn` to serve more"
            cause = f"this process may open only {self._limit:,} files"
            _log.warning("new connections must wait until some of the present %d end: %s. %s.", count, cause, advice)

    def _handshake_done(self, descriptor: int) -> bool:
        """Whether ZeroMQ has admitted a TCP client. Its monitors do not say which connection a handshake was on."""
        if not hasattr(socket, "TCP_INFO"):  # Only Linux can tell.
            return True
        with suppress(OSError), borrowed(descriptor) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            return bool(_BYTES_ACKED.unpack(info)[0] > _GREETING_BYTES + (_CURVE_WELCOME_BYTES if self._auth else 0))
        return True

    def _disconnect(self, descriptor: int) -> None:
        """End a connection. ZeroMQ then closes its descriptor, as if the client had left."""
        if (control := self._connections.get(descriptor)) is not None:
            self._forget(descriptor)
            with suppress(OSError), borrowed(descriptor) as connection:
                if control.has_accepted(connection):  # It may have just ended, and its number gone to another socket.
                    connection.shutdown(socket.SHUT_RDWR)

    def _forget(self, descriptor: int) -> None:
        self._connections.pop(descriptor, None)
        self._unverified.pop(descriptor, None)


@contextmanager
def _monitored(listener: Socket) -> Iterator[Socket]:
    """Yield a monitor socket for the listener's events. Its queue is unbounded, as a full one would stall ZeroMQ."""
    address = f"inproc://limiter-{id(listener)}"
    listener.monitor(address, _EVENTS)
    with listener.context.socket(zmq.PAIR) as monitor:
        monitor.rcvhwm = 0
        monitor.connect(address)
        try:
            yield monitor
        finally:
            listener.disable_monitor()


def _next_event(monitor: Socket) -> tuple[int, int, bytes]:
    kind, descriptor = _EVENT.unpack(monitor.recv())
    return kind, descriptor, monitor.recv()
