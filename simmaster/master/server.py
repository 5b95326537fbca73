"""`Server`: the message loop inside `SimulatorMaster`, which validates messages, batches states and routes replies."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

from simmaster.errors import brief_name
from simmaster.launch.allocator import release_freed_memory
from simmaster.master.batch import Batch, can_join, join
from simmaster.master.clients import Admission, ClientTable, ExpectedSpaces
from simmaster.master.connection import BatchedConnection, Connection, NotOwed
from simmaster.master.plain_connection import PlainConnection, PlainReader
from simmaster.master.sockets import Arrival, MasterSockets
from simmaster.master.throttle import ThrottledLog
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays
from simmaster.wire import messages, plain
from simmaster.wire.codec import WireError, first_of_list, is_compressed, loads

_TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 1.0  # So that a slow hook or a suspended process times no client out.
_LARGE_BYTES = 32 << 10  # Decompressed, such a message may have taken 8 MiB.

Accept = Callable[[], None]
"""A function that acts on a message that has been checked."""
Check = Callable[[Any, Arrival], Accept]
"""A function that checks a whole message and raises if it is bad, so that a bad message changes nothing."""


class _Handler(NamedTuple):
    check: Check
    by_dealer: bool


class Listener(Protocol):
    """The methods of `SimulatorMaster` that the server calls, in the order that things happened."""

    def _connection_admitted(self, connection: Connection) -> None: ...
    def _on_batch(self, batch: Batch) -> None: ...
    def _after_batches(self) -> None: ...
    def _take_request(self, request: plain.Request, acted: bool, mask: Any) -> None: ...
    def _window_sample(self, ident: bytes, idx: int, weight: float, value: float, gaelam: float) -> None: ...
    def _connection_removed(self, connection: Connection, reason: str) -> None: ...


class _FromLostClient(WireError):
    """A dropped client sent the rest of its episode. No error is sent back, since its next state will be accepted."""


class Server:
    """Turns incoming messages into calls on a listener, drops bad ones, times out silent clients and sends replies.

    With `batch_plain`, single-state requests (lists) become rows of batches. Without it they go to the listener
    one by one, so their states may be any value. `spaces`, if given, is what every client must fit.
    """

    def __init__(
        self, sockets: MasterSockets, listener: Listener, timeout: float, batch_plain: bool, spaces: ExpectedSpaces
    ) -> None:
        self.sockets, self.table, self.warn = sockets, ClientTable(), ThrottledLog()
        self.dropped = 0
        self.joins_batches = True
        """Whether the listener gets one batch for each policy, or else each group's as it came."""
        self.last_tick = time.monotonic()
        """When the timeouts were last checked. That happens at least once a second, unless a hook is stuck."""
        self._listener, self._timeout, self._spaces, self._batch_plain = listener, timeout, spaces, batch_plain
        self._reader = PlainReader(spaces if isinstance(spaces, Spaces) else None)
        self._leaving: Connection | None = None
        self._pending: dict[str, list[Batch]] = {}  # The batches that have yet to be delivered, by policy.
        self._pending_plain: set[bytes] = set()  # The plain clients that have a row in those batches.
        self._kinds, self._handlers = messages.by_kind(messages.Message), dict[type, _Handler]()
        self.handle([messages.Hello], self._check_hello, by_dealer=True)
        reports = [messages.Pulse, messages.Saved, messages.Diverged, messages.States, messages.Games]
        self.handle_from_simulators(reports, self._check_report)
        self.handle([plain.Request], self._check_request)
        self.handle([plain.Feed], self._check_feed)

    # The table of message kinds.

    def handle(self, kinds: Iterable[type], check: Check, by_dealer: bool = False) -> None:
        """Route these message classes to `check`, which validates one and returns a function that acts on it.

        They must come by DEALER if `by_dealer`, or else by PUSH.
        """
        for kind in kinds:
            self._handlers[kind] = _Handler(check, by_dealer)
            if kind not in (plain.Request, plain.Feed):  # These are lists, and do not name their kind.
                self._kinds[kind.__name__.lower()] = kind

    def handle_from_simulators(self, kinds: Iterable[type], check: Callable[[Any, BatchedConnection], Accept]) -> None:
        """Register `check(message, connection)` for message classes that only connected simulators may send."""

        def find_sender(message: messages.Pulse, arrival: Arrival) -> Accept:
            message.simulator = arrival.owner + message.simulator
            if self.table.is_stale(message):
                return lambda: None
            return check(message, self.table.sender(message))

        self.handle(kinds, find_sender)

    def refuse(self, kinds: Iterable[type], reason: str, by_dealer: bool = False) -> None:

        def check(message: object, arrival: Arrival) -> Accept:
            raise WireError(reason)

        self.handle(kinds, check, by_dealer)

    # Receiving.

    def turn(self, patience: float) -> None:
        """Wait briefly for messages, handle all that have come, and deliver their states to the listener.

        A state that has had no reply for `patience` seconds gets a warning.
        """
        for arrival in self.sockets.receive(_TICK_SECONDS):
            self._receive(arrival)
        # A client is not late if its message is only waiting to be read, so under a flood the clock runs slow.
        elapsed, drained = time.monotonic() - self.last_tick, self.sockets.drained
        if elapsed >= (_TICK_SECONDS if drained else _LONGEST_TICK_SECONDS):
            self.last_tick += elapsed
            self._check_timeouts(min(elapsed, _LONGEST_TICK_SECONDS) if drained else _TICK_SECONDS, patience)
            if not self._pending:
                self._listener._after_batches()
        self._deliver()

    def _receive(self, arrival: Arrival) -> None:
        """Decode and validate one message, then act on it. An invalid message is logged and dropped."""
        sender, data, owner = arrival
        value = None
        try:
            value = loads(data)
            if type(value) is list and sender is not None:
                raise WireError("a list came by the DEALER, but requests go by the PUSH socket")
            message = plain.parse(value, owner) if type(value) is list else messages.parse_as(self._kinds, value)
            handler = self._handlers.get(type(message))
            if handler is None or handler.by_dealer != (sender is not None):
                raise WireError(f"a {type(message).__name__.lower()} message does not belong on this socket")
            accept = handler.check(message, arrival)
        except Exception as error:  # No message may stop the master, whatever it provokes.
            self._drop(sender or self._claimed_sender(value, data, owner), value, error)
        else:
            accept()
            return
        if len(data) > _LARGE_BYTES:
            value = message = None
            release_freed_memory()

    def _enqueue(self, batch: Batch) -> None:
        others = self._pending.get(batch.policy)
        if others and self._spaces is None and not can_join(batch, others):
            self._deliver()
        self._pending.setdefault(batch.policy, []).append(batch)

    def _deliver(self) -> None:
        """Join the pending batches into one for each policy, and pass them to the listener."""
        if self._pending:
            pending, self._pending = self._pending, {}
            self._pending_plain.clear()
            for batches in pending.values():
                for batch in [join(batches)] if self.joins_batches else batches:
                    self._listener._on_batch(batch)
            self._listener._after_batches()

    # Replying.

    def reply_batch(self, batch: Batch, actions: Arrays) -> None:
        """Send each row's action to its client, skipping clients that need no action or have disconnected."""
        try:
            for name, message in self.table.answer(batch, actions):
                self._send(name, message)
        except NotOwed:
            raise ValueError("reply_batch was given a row that had been answered already") from None

    def reply(self, ident: bytes, action: object) -> None:
        connection, group, row = self.table.places[ident]
        try:
            if message := connection.answer_one(group, row, action):
                self._send(connection.name, message)
        except NotOwed:
            self.warn("a reply to %s was dropped: that client was not waiting for one", brief_name(ident))
        except (SpaceError, TypeError) as error:
            raise ValueError(f"the reply to {brief_name(ident)} is not an action: {error}") from None

    def client_name(self, client: int) -> str:
        return self.table.idents[client].decode(errors="replace")

    def send(self, connection: Connection, message: object) -> None:
        """Send a message to a simulator, unless it has been lost."""
        if self.table.connections.get(connection.name) is connection:
            self._send(connection.name, messages.encode(message))

    def notify(self, name: bytes, message: object) -> None:
        """Send a message to the DEALER called `name`. If it is unreachable, retry briefly and then give up."""
        self.sockets.notify(name, messages.encode(message))

    def _send(self, name: bytes, reply: bytes) -> None:
        if self._leaving is None or self._leaving.name != name:
            self.sockets.send(name, reply)

    # The handlers of the batched form, which built-in simulators speak.

    def _check_hello(self, hello: messages.Hello, arrival: Arrival) -> Accept:
        assert arrival.sender is not None
        return partial(self._accept_hello, arrival.sender, self.table.check_hello(arrival.sender, hello, self._spaces))

    def _accept_hello(self, name: bytes, admission: Admission) -> None:
        if name in self.table.connections:
            self._lose(self.table.connections[name], "it started again")
        self._listener._connection_admitted(self.table.admit(name, admission))
        self.sockets.send(name, messages.encode(self.table.welcome(admission)))

    def _check_report(self, message: messages.Pulse, connection: BatchedConnection) -> Accept:
        return partial(self._accept_report, connection, len(connection.clients), connection.receive(message))

    def _accept_report(self, connection: Connection, clients_before: int, batches: list[Batch]) -> None:
        self.sockets.was_awaited = bool(batches)  # A group cannot report again until it has been answered.
        if len(connection.clients) > clients_before:
            self._listener._connection_admitted(connection)
        for batch in batches:
            self._enqueue(batch)

    # The handlers of the plain forms, which are lists with one client's state.

    def _check_request(self, request: plain.Request, arrival: Arrival) -> Accept:
        known = self._plain_connection(request.ident)
        continued = None if known is None or known.has_restarted(request) else known
        if request.is_last and (continued is None or not continued.in_episode):
            raise (_FromLostClient if known is None else WireError)("an episode cannot end before its first action")
        observation = self._reader.observation(request) if self._batch_plain or self._spaces else {}
        mask = self._reader.mask(request, observation)
        info: Arrays = {}
        self.table.infos.write(info, 0, 1, request.info)

        def accept() -> None:
            connection = continued or self._admit_plain(request.ident)
            connection.compresses |= is_compressed(arrival.data)
            if connection.name in self._pending_plain:  # No batch may have a client twice.
                self._deliver()
            connection.receive(request)
            if self._batch_plain:
                self._enqueue(connection.to_batch(request, observation, mask, info))
                self._pending_plain.add(connection.name)
            else:
                self._listener._take_request(request, connection.acted, None if mask is None else mask[0])

        return accept

    def _check_feed(self, feed: plain.Feed, arrival: Arrival) -> Accept:
        if (connection := self._plain_connection(feed.ident)) is None:
            raise _FromLostClient("a feed came from a client that has sent no state")
        return partial(self._accept_feed, connection, feed)

    def _accept_feed(self, connection: PlainConnection, feed: plain.Feed) -> None:
        if connection.name in self._pending_plain:
            self._deliver()
        connection.quiet_seconds = None
        self._listener._window_sample(*feed)

    def _plain_connection(self, ident: bytes) -> PlainConnection | None:
        if isinstance(self._spaces, dict):
            raise WireError("this run's environment has several agents, which only the batched form can carry")
        return self.table.plain_connection(ident)

    def _admit_plain(self, ident: bytes) -> PlainConnection:
        if ident in self.table.connections:
            self._lose(self.table.connections[ident], "it started again")
        self._listener._connection_admitted(connection := self.table.admit_plain(ident))
        return connection

    # Lost simulators and bad messages.

    def dismiss(self, name: bytes, incarnation: int | None, reason: str, was_killed: bool = False) -> None:
        """Drop an ended simulator, if launch `incarnation` of it (None for any) is connected. Log any `reason`."""
        connection = self.table.connections.get(name)
        if isinstance(connection, BatchedConnection) and incarnation in (None, connection.incarnation):
            connection.was_killed = was_killed
            self._lose(connection, reason)

    def _check_timeouts(self, seconds: float, patience: float) -> None:
        for connection in list(self.table.connections.values()):
            quiet = connection.count_quiet(seconds)
            if connection.awaited and quiet > self._timeout + messages.PULSE_SECONDS:
                self._lose(connection, f"it was silent for {self._timeout:g} s when it should have been stepping")
            elif waiting := connection.newly_overdue(seconds, patience):
                names = brief_name([self.table.idents[client] for client in waiting])
                self.warn("no reply for %g s to %s: every state needs one, from reply or reply_batch", patience, names)

    def _lose(self, connection: Connection, reason: str) -> None:
        """Drop a connection. Its pending states are still delivered, but the replies to them are discarded."""
        self._leaving = connection
        self._deliver()
        self._listener._connection_removed(connection, reason)
        self.table.remove(connection, reason)
        self._leaving = None
        self.sockets.forget(connection.name)

    def _claimed_sender(self, value: object, data: bytes, owner: bytes) -> bytes | None:
        """Return the sender that a bad message names, or None if an error sent there could stop a healthy one."""
        value = [first_of_list(data)] if value is None else value
        if type(value) is list:
            ident = plain.sender_of(value, owner)
            connection = self.table.connections.get(ident or b"")
            return None if ident in self.table.reserved or isinstance(connection, BatchedConnection) else ident
        if type(value) is not dict or (name := plain.sender_of([value.get("simulator")], owner)) is None:
            return None
        connection, run, incarnation = self.table.connections.get(name), value.get("run"), value.get("incarnation")
        genuine = type(run) is str and run == self.table.run and type(incarnation) is int
        unknown = connection is None and name not in self.table.reserved
        return name if unknown or (genuine and getattr(connection, "incarnation", None) == incarnation) else None

    def _drop(self, sender: bytes | None, value: object, error: Exception) -> None:
        """Count and log a bad message, and tell its sender why it was dropped."""
        connection = self.table.connections.get(sender or b"")
        if isinstance(connection, PlainConnection) and plain.claims_ending(value):
            connection.lost_ending = True  # It may go straight on, and its next episode must not be joined to this one.
        cause = str(error)[:500] if isinstance(error, WireError) else f"reading it raised {type(error).__name__}"
        self.dropped += 1
        origin = "" if sender is None else f" from {brief_name(sender)}"
        self.warn("dropped a message%s (%d so far): %s", origin, self.dropped, cause)
        if sender is not None and not isinstance(error, _FromLostClient):
            self.notify(sender, messages.Refusal(cause))
