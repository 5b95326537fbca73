"""The master's two ZeroMQ sockets, PULL and ROUTER: receiving fairly, and sending without blocking."""

import heapq
import socket
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import zmq

from simmaster.config.schema import MAX_CLIENTS
from simmaster.errors import brief_name
from simmaster.master.throttle import FloodGuard, ThrottledLog
from simmaster.wire.auth import KeyAuthenticator
from simmaster.wire.connection_limit import ConnectionLimiter
from simmaster.wire.endpoints import (
    DONTWAIT,
    ROUTE_SEPARATOR,
    Pipes,
    Socket,
    bind,
    connection_of,
    has_message,
    open_socket,
    send_frame,
)
from simmaster.wire.keys import MasterKeys

_HIGH_WATER_MARK = 64  # Messages for each connection. Past it, the sender's own queue fills.
_MOST_A_TURN = 1024
_REPLY_HOLD_SECONDS = 60.0
_NOTICE_HOLD_SECONDS = 2.0
_UNREACHED_WARNING_SECONDS = 3.0
_MOST_NOTICES_HELD = 256
_FIRST_RETRY_SECONDS = 0.002
_MORE_DONTWAIT = int(zmq.DONTWAIT | zmq.SNDMORE)
_SHORTEST_SECRET = 16
_IDENTITY_RULE = (
    f"with keys, a DEALER must set ZMQ_PROBE_ROUTER, and its identity must be its ident, `{ROUTE_SEPARATOR.decode()}` "
    f"and at least {_SHORTEST_SECRET} random characters"
)


class Arrival(NamedTuple):
    sender: bytes | None
    """The name of the DEALER that sent it, or None if it came by PUSH."""
    data: bytes
    owner: bytes = b""
    """With keys, the prefix for every name in the message, so that no key can speak for another's clients."""


class _Held(NamedTuple):
    message: bytes
    since: float
    until: float


class MasterSockets:
    """The master's sockets, bound when constructed. One thread uses them, but any thread may call `wake`."""

    def __init__(self, pipes: Pipes, keys: MasterKeys | None = None) -> None:
        self.drained = True
        """Whether the last `receive` left nothing waiting."""
        self.was_awaited = False
        """The server sets this if the latest message had to wait for an answer, and so is no part of a flood."""
        self._stopped = self._wake_pending = False
        self._held: dict[bytes, _Held] = {}
        self._retries: list[tuple[float, bytes, float]] = []  # A heap of (when, name, the `since` of what is held).
        self._routes, self._reached, self._warn = _Routes(), set[bytes](), ThrottledLog()
        self._flood_guard = FloodGuard()
        self._connection = -1  # The descriptor that the latest message came by.
        with ExitStack() as resources:
            context: zmq.Context[Socket] = zmq.Context()
            resources.callback(context.destroy)
            self._auth = resources.enter_context(closing(KeyAuthenticator(context, keys))) if keys else None
            options = {"rcvhwm": _HIGH_WATER_MARK, "linger": 100, **(self._auth.options if self._auth else {})}
            self._pull = resources.enter_context(open_socket(context, zmq.PULL, **options))
            # Without handover, a simulator that restarts under its old name would be ignored.
            options |= {"router_handover": 1, "router_mandatory": 1}
            self._router = resources.enter_context(open_socket(context, zmq.ROUTER, **options))
            self._woken, self._waker = map(resources.enter_context, socket.socketpair())
            limiter = resources.enter_context(closing(ConnectionLimiter((self._pull, self._router), pipes, self._auth)))
            self.pipes = Pipes(*limiter.addresses)
            # Left to the garbage collector, a context that is in a cycle with its open sockets would hang.
            self._close = weakref.finalize(self, _release, resources.pop_all(), limiter.thread)
        self._close.atexit = False  # The master's thread may be using them then.
        self._waker.setblocking(False)
        self._poller = zmq.Poller()
        for source in (self._pull, self._router, self._woken.fileno()):
            self._poller.register(source, zmq.POLLIN)

    def listen_privately(self, pipes: Pipes) -> None:
        """Bind two more addresses, with no limit on connections. Call it before the master's thread starts."""
        for listener, address in zip((self._pull, self._router), pipes, strict=True):
            bind(listener, address)

    def receive(self, seconds: float) -> Iterator[Arrival]:
        """Wait up to `seconds`, then yield every waiting message, or under a flood only a fair share."""
        if self._retries:
            seconds = min(seconds, self._retry())
        if pause := self._flood_guard.take_pause():
            time.sleep(pause)
        ready = dict(self._poller.poll(int(seconds * 1000) + 1))
        self.drained = True
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
            self._wake_pending = False
        if self._router in ready:
            yield from self._drain(self._router, self._read_router)
        if self._pull in ready:
            yield from self._drain(self._pull, self._read_pull)

    def send(self, name: bytes, message: bytes) -> None:
        """Send a reply, retrying for up to a minute: a DEALER often connects after its first state is read."""
        self._held.pop(name, None)
        if self._try_send(name, message):
            self._reached.add(name)
        else:
            self._hold(name, message, _REPLY_HOLD_SECONDS)

    def notify(self, name: bytes, message: bytes) -> None:
        """Send a low-priority message. If that fails, retry for two seconds, unless many others are waiting."""
        if not self._try_send(name, message) and name not in self._held and len(self._held) < _MOST_NOTICES_HELD:
            self._hold(name, message, _NOTICE_HOLD_SECONDS)

    def forget(self, name: bytes) -> None:
        self._held.pop(name, None)
        self._reached.discard(name)

    def wake(self) -> None:
        """Make `receive` stop waiting."""
        if not self._wake_pending:
            self._wake_pending = True
            with suppress(OSError):  # It has been closed.
                self._waker.send(b"!")

    def stop_receiving(self) -> None:
        """Make `receive` end, even while messages keep coming."""
        self._stopped = True
        self.wake()

    def close(self) -> None:
        """Close both sockets, after a moment for the last replies to leave."""
        self._close()

    def _drain(self, source: Socket, read: Callable[[], Arrival | None]) -> Iterator[Arrival]:
        self._flood_guard.begin_turn()
        for _ in range(_MOST_A_TURN):
            if self._stopped:
                return
            try:
                arrival = read()
            except zmq.Again:
                return
            self.was_awaited = False
            if arrival is not None:
                yield arrival
            if self._flood_guard.ends_turn(self._connection, self.was_awaited):
                break
            if self.was_awaited and not has_message(source):  # A group's message is most often alone.
                return
        self.drained = False

    def _read_pull(self) -> Arrival | None:
        frame = self._pull.recv(DONTWAIT, copy=False)
        self._connection = connection_of(frame)
        owner = self._auth.owner_of(frame) if self._auth else b""
        return None if owner is None else Arrival(None, frame.bytes, owner)

    def _read_router(self) -> Arrival | None:
        identity, *frames = self._router.recv_multipart(DONTWAIT, copy=False)
        self._connection = connection_of(frames[0])
        data = b"".join(frame.buffer for frame in frames)
        if self._auth is None:
            return Arrival(identity.bytes, data)
        if (owner := self._auth.owner_of(frames[0])) is None:
            return None
        if (name := self._routes.learn(owner, identity.bytes)) is None:
            self._warn("dropped a message with the key %s: %s", owner.decode().removesuffix(":"), _IDENTITY_RULE)
        return Arrival(name, data, owner) if name and data else None  # An empty one is only a probe.

    def _try_send(self, name: bytes, message: bytes) -> bool:
        if (identity := self._routes.identity_of(name) if self._auth else name) is None:
            return False
        try:
            send_frame(self._router, identity, _MORE_DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # Not connected, or not reading.
                return False
            raise
        send_frame(self._router, message, DONTWAIT)
        return True

    def _hold(self, name: bytes, message: bytes, seconds: float) -> None:
        now = time.monotonic()
        self._held[name] = _Held(message, now, now + seconds)
        heapq.heappush(self._retries, (now + _FIRST_RETRY_SECONDS, name, now))

    def _retry(self) -> float:
        """Resend the undelivered messages that are due, with backoff. Return the seconds until the next retry."""
        now = time.monotonic()
        while self._retries and self._retries[0][0] <= now:
            _, name, since = heapq.heappop(self._retries)
            if (held := self._held.get(name)) is None or held.since != since:
                continue
            if now > held.until or self._try_send(name, held.message):
                del self._held[name]
                continue
            heapq.heappush(self._retries, (due := now + _FIRST_RETRY_SECONDS + (now - since) / 4, name, since))
            if now < since + _UNREACHED_WARNING_SECONDS <= due and name not in self._reached:
                rule = _IDENTITY_RULE if self._auth else f"it must have that identity, and connect to {self.pipes.s2c}"
                self._warn("there is no DEALER to answer %s on: %s", brief_name(name), rule)
        return self._retries[0][0] - now if self._retries else float("inf")


class _Routes:
    """Maps client names to DEALER identities when CURVE is on. A key with too many clients loses its oldest.

    A ROUTER gives an identity to whoever connected with it last, whatever their key. So a DEALER's identity is its
    ident and then a secret, and the master learns it from a message, whose key it can check.
    """

    def __init__(self) -> None:
        self._identities: dict[bytes, bytes] = {}
        self._names: defaultdict[bytes, dict[bytes, None]] = defaultdict(dict)

    def learn(self, owner: bytes, identity: bytes) -> bytes | None:
        """Record a DEALER's identity and return its client's name, or None if the identity has no secret."""
        ident, _, secret = identity.rpartition(ROUTE_SEPARATOR)
        if not ident or len(secret) < _SHORTEST_SECRET:
            return None
        name, names = owner + ident, self._names[owner]
        names.pop(name, None)
        names[name], self._identities[name] = None, identity
        if len(names) > 2 * MAX_CLIENTS:
            del names[oldest := next(iter(names))], self._identities[oldest]
        return name

    def identity_of(self, name: bytes) -> bytes | None:
        return self._identities.get(name)


def _release(resources: ExitStack, limiter: threading.Thread) -> None:
    """Close the sockets. If called on the `limiter` thread, which cannot join itself, do so on a new thread."""
    if threading.current_thread() is limiter:
        threading.Thread(target=resources.close, name="simmaster-closer", daemon=True).start()
    else:
        resources.close()
