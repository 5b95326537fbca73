"""The master's server: it checks each incoming message by a table of kinds, makes batches, and routes the replies."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol

from simmaster.errors import brief_name
from simmaster.launch.allocator import hand_back_freed_memory
from simmaster.master.batch import Batch, can_join, join
from simmaster.master.clients import Admission, ClientTable, Expected, Roll
from simmaster.master.connection import BatchedConnection, Connection, NotOwed
from simmaster.master.plain_connection import PlainConnection, Reader
from simmaster.master.sockets import Arrival, MasterSockets
from simmaster.master.throttle import Warnings
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays
from simmaster.wire import messages, plain
from simmaster.wire.codec import WireError, first_of_list, is_compressed, loads
from simmaster.wire.endpoints import Pipes

_TICK_SECONDS = 0.1
_MOST_SECONDS_A_TURN = 1.0  # So that a slow hook or a suspended process expires nobody.
_LARGE_BYTES = 32 << 10  # Decompressed, such a message may have taken 8 MiB.


Accept = Callable[[], None]
"""Acts on a message that has been checked."""
Check = Callable[[Any, Arrival], Accept]
"""Checks a whole message and raises if it is bad, so that a bad message changes nothing."""


class _Handler(NamedTuple):
    check: Check
    by_dealer: bool


class Listener(Protocol):
    """What the exchange calls, in the order that things happened. `SimulatorMaster` is one."""

    def _add_connection(self, connection: Connection) -> None: ...
    def _on_batch(self, batch: Batch) -> None: ...
    def _after_batches(self) -> None: ...
    def _take_request(self, request: plain.Request, acted: bool, mask: Any) -> None: ...
    def _window_sample(self, ident: bytes, idx: int, weight: float, value: float, gaelam: float) -> None: ...
    def _drop_connection(self, connection: Connection, reason: str) -> None: ...


class _Unheard(WireError):
    """The tail of an episode from a client that was lost. Its next state will be welcome, so it is not told."""


class Server:
    """Reads every wire form, drops what is bad, keeps the deadlines, and routes the replies.

    With `batch_plain`, plain requests become rows of batches. Without it they go to the listener
    one by one, so their states may be any value. `spaces`, if given, is what every client must fit.
    """

    def __init__(
        self, sockets: MasterSockets, listener: Listener, timeout: float, batch_plain: bool, spaces: Expected
    ) -> None:
        self.pipes, self.table, self.warn = sockets.pipes, ClientTable(), Warnings()
        self.roll = Roll(self.table)
        self.dropped = 0
        self._sockets, self._listener, self._timeout, self._spaces = sockets, listener, timeout, spaces
        self._reader, self._batch_plain = Reader(spaces if isinstance(spaces, Spaces) else None), batch_plain
        self._leaving: Connection | None = None
        self._arrived: dict[str, list[Batch]] = {}  # By policy.
        self._plain_arrived: set[bytes] = set()
        self.last_tick = time.monotonic()
        """It moves on at least once a second, unless a hook is stuck."""
        self._kinds, self._handlers = messages.by_kind(messages.Message), dict[type, _Handler]()
        self.handle([messages.Hello], self._check_hello, by_dealer=True)
        self.handle_from_simulators(
            [messages.Pulse, messages.Saved, messages.States, messages.Games], self._check_report
        )
        self.handle([plain.Request, plain.Feed], self._check_plain)

    def handle(self, kinds: Iterable[type], check: Check, by_dealer: bool = False) -> None:
        """Enter kinds of message in the server's table, in place of any earlier entry. They come by DEALER or PUSH."""
        for kind in kinds:
            self._handlers[kind] = _Handler(check, by_dealer)
            if kind not in (plain.Request, plain.Feed):  # These are lists, and do not name their kind.
                self._kinds[kind.__name__.lower()] = kind

    def handle_from_simulators(self, kinds: Iterable[type], check: Callable[[Any, BatchedConnection], Accept]) -> None:
        """Enter kinds of message that a welcomed simulator pushes. `check` is also given that one's connection."""

        def find_sender(message: messages.Pulse, arrival: Arrival) -> Accept:
            message.simulator = arrival.owner + message.simulator
            if self.table.is_last_word(message):
                return lambda: None
            return check(message, self.table.sender(message))

        self.handle(kinds, find_sender)

    def refuse(self, kinds: Iterable[type], reason: str, by_dealer: bool = False) -> None:
        """Answer every message of these kinds with a refusal."""

        def check(message: object, arrival: Arrival) -> Accept:
            raise WireError(reason)

        self.handle(kinds, check, by_dealer)

    def turn(self, patience: float) -> None:
        """Wait briefly, then deal with all that has come. A state unanswered for `patience` seconds gets a warning."""
        for arrival in self._sockets.receive(_TICK_SECONDS):
            self._receive(arrival)
        # Nobody is late whose message is only waiting to be read: under a flood, the clock runs slow.
        elapsed, drained = time.monotonic() - self.last_tick, self._sockets.drained
        if elapsed >= (_TICK_SECONDS if drained else _MOST_SECONDS_A_TURN):
            self.last_tick += elapsed
            self._check_deadlines(min(elapsed, _MOST_SECONDS_A_TURN) if drained else _TICK_SECONDS, patience)
            if not self._arrived:
                self._listener._after_batches()
        self._deliver()

    def listen_privately(self, pipes: Pipes) -> None:
        """Also take simulators at two private addresses, which outside clients cannot crowd them out of."""
        self._sockets.listen_privately(pipes)

    def reply(self, ident: bytes, action: object) -> None:
        """Answer one client."""
        connection, group, row = self.table.places[ident]
        try:
            if message := connection.answer_one(group, row, action):
                self._send(connection.name, message)
        except NotOwed:
            self.warn("a reply to %s was dropped: that client was not waiting for one", brief_name(ident))
        except (SpaceError, TypeError) as error:
            raise ValueError(f"the reply to {brief_name(ident)} is not an action: {error}") from None

    def reply_batch(self, batch: Batch, actions: Arrays) -> None:
        """Answer the batch's clients that wait and have not been lost."""
        try:
            for name, message in self.table.answer(batch, actions):
                self._send(name, message)
        except NotOwed:
            raise ValueError("reply_batch was given a row that had been answered already") from None

    def client_name(self, client: int) -> str:
        return self.table.idents[client].decode(errors="replace")

    def send(self, connection: Connection, message: object) -> None:
        """Send a message to a simulator, unless it has been lost."""
        if self.table.connections.get(connection.name) is connection:
            self._send(connection.name, messages.encode(message))

    def notify(self, name: bytes, message: object) -> None:
        """Send a message to any DEALER. If that cannot be reached, the message is held only briefly."""
        self._sockets.notify(name, messages.encode(message))

    def dismiss(self, name: bytes, incarnation: int | None, reason: str) -> None:
        """Give up on a simulator that is known to have ended, unless that has been done. No reason, no warning."""
        if isinstance(connection := self.table.connections.get(name), BatchedConnection) and incarnation in (
            None,
            connection.incarnation,
        ):
            self._lose(connection, reason)

    def _send(self, name: bytes, reply: bytes) -> None:
        if self._leaving is None or self._leaving.name != name:
            self._sockets.send(name, reply)

    def _receive(self, arrival: Arrival) -> None:
        """Decode one message, have its kind's handler check it whole, and only then act on it."""
        (sender, data, owner), value = arrival, None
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
            hand_back_freed_memory()

    def _check_hello(self, hello: messages.Hello, arrival: Arrival) -> Accept:
        assert arrival.sender is not None
        return partial(self._welcome, arrival.sender, self.table.check(arrival.sender, hello, self._spaces))

    def _check_report(self, message: messages.Pulse, connection: BatchedConnection) -> Accept:
        return partial(self._report, connection, len(connection.clients), connection.receive(message))

    def _check_plain(self, message: plain.Request | plain.Feed, arrival: Arrival) -> Accept:
        if isinstance(self._spaces, dict):
            raise WireError("this run's environment has several agents, which only the batched form can carry")
        connection = self.table.plain_connection(message.ident)
        if isinstance(message, plain.Feed):
            if connection is None:
                raise _Unheard("a feed came from a client that has sent no state")
            return partial(self._feed, connection, message)
        restarted = connection is not None and connection.has_restarted(message)
        if message.is_last and (connection is None or restarted or not connection.can_end()):
            raise (_Unheard if connection is None else WireError)("an episode cannot end before its first action")
        observation = self._reader.observation(message) if self._batch_plain or self._spaces else {}
        mask = self._reader.mask(message, observation)
        info: Arrays = {}
        self.table.infos.write(info, 0, 1, message.info)
        return partial(
            self._request, connection, restarted, message, observation, mask, info, is_compressed(arrival.data)
        )

    def _welcome(self, name: bytes, admission: Admission) -> None:
        if name in self.table.connections:
            self._lose(self.table.connections[name], "it started again")
        self._listener._add_connection(self.table.admit(name, admission))
        self._sockets.send(name, messages.encode(self.table.welcome(admission)))

    def _report(self, connection: Connection, clients_before: int, batches: list[Batch]) -> None:
        self._sockets.was_awaited = bool(batches)  # A group cannot report again until it has been answered.
        if len(connection.clients) > clients_before:
            self._listener._add_connection(connection)
        self._arrive(*batches)

    def _request(
        self,
        connection: PlainConnection | None,
        restarted: bool,
        request: plain.Request,
        observation: Arrays,
        mask: Any,
        info: Arrays,
        compressed: bool,
    ) -> None:
        if connection is not None and restarted:
            self._lose(connection, "it started again")
        if connection is None or restarted:
            connection = self.table.admit_plain(request.ident)
            self._listener._add_connection(connection)
        connection.compresses |= compressed
        if not self._batch_plain:
            connection.receive(request)
            self._listener._take_request(request, connection.acted, None if mask is None else mask[0])
            return
        if connection.name in self._plain_arrived:  # An ending and the next first state. No batch has a client twice.
            self._deliver()
        connection.receive(request)
        self._arrive(connection.to_batch(request, observation, mask, info))
        self._plain_arrived.add(connection.name)

    def _feed(self, connection: PlainConnection, feed: plain.Feed) -> None:
        if connection.name in self._plain_arrived:
            self._deliver()
        connection.quiet_seconds = None
        self._listener._window_sample(*feed)

    def _arrive(self, *batches: Batch) -> None:
        for batch in batches:
            others = self._arrived.get(batch.policy)
            if others and self._spaces is None and not can_join(batch, others):
                self._deliver()
            self._arrived.setdefault(batch.policy, []).append(batch)

    def _deliver(self) -> None:
        if self._arrived:
            arrived, self._arrived = self._arrived, {}
            self._plain_arrived.clear()
            for batches in arrived.values():
                self._listener._on_batch(join(batches))
            self._listener._after_batches()

    def _lose(self, connection: Connection, reason: str) -> None:
        self._leaving = (
            connection  # What it said before is still delivered, but its successor must not get the replies.
        )
        self._deliver()
        self.roll.note_loss(connection, reason)
        self._listener._drop_connection(connection, reason)
        self.table.remove(connection)
        self._leaving = None
        self._sockets.forget(connection.name)

    def _check_deadlines(self, seconds: float, patience: float) -> None:
        for connection in list(self.table.connections.values()):
            quiet = connection.count_quiet(seconds)
            if connection.awaited and quiet > self._timeout + messages.PULSE_SECONDS:
                self._lose(connection, f"it was silent for {self._timeout:g} s when it should have been stepping")
            elif waiting := connection.overlooked(seconds, patience):
                names = brief_name([self.table.idents[client] for client in waiting])
                self.warn("no reply for %g s to %s: every state needs one, from reply or reply_batch", patience, names)

    def _claimed_sender(self, value: object, data: bytes, owner: bytes) -> bytes | None:
        """Who a bad message says it is from, unless telling them could stop a sound simulator of that name."""
        value = [first_of_list(data)] if value is None else value
        if type(value) is list:
            ident = plain.sender_of(value, owner)
            is_batched = ident in self.table.reserved or isinstance(
                self.table.connections.get(ident or b""), BatchedConnection
            )
            return None if is_batched else ident
        if type(value) is not dict or (name := plain.sender_of([value.get("simulator")], owner)) is None:
            return None
        connection, run, incarnation = self.table.connections.get(name), value.get("run"), value.get("incarnation")
        genuine = type(run) is str and run == self.table.run and type(incarnation) is int
        unknown = connection is None and name not in self.table.reserved
        return name if unknown or (genuine and getattr(connection, "incarnation", None) == incarnation) else None

    def _drop(self, sender: bytes | None, value: object, error: Exception) -> None:
        if isinstance(connection := self.table.connections.get(sender or b""), PlainConnection) and plain.claims_ending(
            value
        ):
            connection.lost_ending = True  # It may go straight on, and its next episode must not be joined to this one.
        cause = str(error)[:500] if isinstance(error, WireError) else f"reading it raised {type(error).__name__}"
        self.dropped += 1
        origin = "" if sender is None else f" from {brief_name(sender)}"
        self.warn("dropped a message%s (%d so far): %s", origin, self.dropped, cause)
        if sender is not None and not isinstance(error, _Unheard):
            self.notify(sender, messages.Refusal(cause))
