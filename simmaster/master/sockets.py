"""The master's PULL and ROUTER. One thread uses them; any thread may wake it."""

import heapq
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import zmq
import zmq.backend

from simmaster.errors import ConfigError
from simmaster.wire.endpoints import Pipes, open_socket

_HIGH_WATER_MARK = 64  # Messages for each connection. Past it, the sender's own queue fills.
_MOST_A_TURN = 1024
_REPLY_HOLD_SECONDS = 60.0
_NOTICE_HOLD_SECONDS = 2.0
_MOST_NOTICES_HELD = 256
_FIRST_RETRY_SECONDS = 0.002
# As plain integers: pyzmq's flag types cost more than the calls that take them.
_DONTWAIT, _MORE_DONTWAIT = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_send_frame = zmq.backend.Socket.send  # Without the wrapper that only serves draft socket types.


class _Held(NamedTuple):
    message: bytes
    since: float
    until: float


class MasterSockets:
    """Binds both addresses when constructed. Sending never blocks."""

    def __init__(self, pipes: Pipes) -> None:
        self.drained = True
        """Whether the last `receive` left nothing waiting."""
        self._stopped = self._wake_pending = False
        self._held: dict[bytes, _Held] = {}
        self._retries: list[tuple[float, bytes, float]] = []  # A heap of (when, peer, the `since` of what is held).
        self._context: zmq.Context[Any] = zmq.Context()
        self._pull = open_socket(self._context, zmq.PULL, rcvhwm=_HIGH_WATER_MARK)
        # Without handover, a simulator that restarts under its old name would be ignored.
        options = {"rcvhwm": _HIGH_WATER_MARK, "router_handover": 1, "router_mandatory": 1}
        self._router = open_socket(self._context, zmq.ROUTER, **options)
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
        if self._retries:
            seconds = min(seconds, self._retry())
        ready = dict(self._poller.poll(int(seconds * 1000) + 1))
        self.drained = True
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
            self._wake_pending = False
        if self._router in ready:
            sender, *frames = self._router.recv_multipart()
            yield sender, b"".join(frames)
        if self._pull in ready:
            for _ in range(_MOST_A_TURN):
                if self._stopped:
                    return
                try:
                    message = self._pull.recv(_DONTWAIT)
                except zmq.Again:
                    return
                yield None, message
            self.drained = False

    def send(self, peer: bytes, message: bytes) -> None:
        """Send a reply, or hold it for a while: a client's DEALER often connects after its first state is read."""
        self._held.pop(peer, None)
        if not self._try(peer, message):
            self._hold(peer, message, _REPLY_HOLD_SECONDS)

    def notify(self, peer: bytes, message: bytes) -> None:
        """Send something that matters less than a reply. It is held only briefly, and only if few others are."""
        if not self._try(peer, message) and peer not in self._held and len(self._held) < _MOST_NOTICES_HELD:
            self._hold(peer, message, _NOTICE_HOLD_SECONDS)

    def forget(self, peer: bytes) -> None:
        """Drop what is held for a peer."""
        self._held.pop(peer, None)

    def wake(self) -> None:
        """End the current wait."""
        if not self._wake_pending:
            self._wake_pending = True
            with suppress(OSError):  # It has been closed.
                self._waker.send(b"!")

    def stop_receiving(self) -> None:
        """Make `receive` end, even while messages keep coming."""
        self._stopped = True
        self.wake()

    def close(self) -> None:
        """Free both addresses, after a moment for the last replies to leave."""
        self._context.destroy(linger=100)
        self._woken.close()
        self._waker.close()

    def _try(self, peer: bytes, message: bytes) -> bool:
        try:
            _send_frame(self._router, peer, _MORE_DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):  # Not connected, or not reading.
                return False
            raise
        _send_frame(self._router, message, _DONTWAIT)
        return True

    def _hold(self, peer: bytes, message: bytes, seconds: float) -> None:
        now = time.monotonic()
        self._held[peer] = _Held(message, now, now + seconds)
        heapq.heappush(self._retries, (now + _FIRST_RETRY_SECONDS, peer, now))

    def _retry(self) -> float:
        """Try what is due, ever less often as it ages. Gives the seconds until the next is due."""
        now = time.monotonic()
        while self._retries and self._retries[0][0] <= now:
            _, peer, since = heapq.heappop(self._retries)
            if (held := self._held.get(peer)) is None or held.since != since:
                continue
            if now > held.until or self._try(peer, held.message):
                del self._held[peer]
            else:
                heapq.heappush(self._retries, (now + _FIRST_RETRY_SECONDS + (now - since) / 4, peer, since))
        return self._retries[0][0] - now if self._retries else float("inf")
