"""`ClientTable`: the master's registry of connected simulators and their clients (one per environment or agent)."""

import heapq
import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.errors import brief, brief_name
from simmaster.master.batch import Batch
from simmaster.master.connection import BatchedConnection, Connection, GroupState, Numbers, StatesConnection, TapeKeeper
from simmaster.master.env_states import EnvStates
from simmaster.master.games_connection import GamesConnection
from simmaster.master.plain_connection import PlainConnection
from simmaster.spaces.description import MAX_ELEMENTS, SpaceError, Spaces, elements
from simmaster.spaces.infos import InfoColumns
from simmaster.spaces.layout import Arrays, Layout, all_true
from simmaster.spaces.masks import MaskLayout
from simmaster.wire import messages
from simmaster.wire.codec import MAX_MESSAGE_BYTES, WireError
from simmaster.wire.remote_messages import SimulatorStatus

ExpectedSpaces = Spaces | Mapping[str, Spaces] | None
"""The spaces that a master's clients must fit: one pair, a pair for each role, or None for any."""

_MOST_ROLES = 1024


@dataclass
class Admission:
    """The validated contents of a simulator's opening `Hello` message."""

    incarnation: int
    spaces: Spaces | dict[str, Spaces]
    """A dict by role, if its environments have several agents."""
    groups: list[dict[bytes, int]]
    """For each group, its clients' idents and their environments' numbers."""


class ClientTable:
    """Numbers the clients, and finds the connection for each message and each action. It uses no socket or clock."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(8)
        """A random name that tells this master's simulators from those of an earlier one at the same address."""
        self.connections: dict[bytes, Connection] = {}
        self.idents: dict[int, bytes] = {}
        """Each client's name, by number."""
        self.places: dict[bytes, tuple[Connection, int, int]] = {}
        """Each client's connection, group and row, by name."""
        self.infos = InfoColumns()
        """The info columns, which all connections share so that their batches can be joined."""
        self.params: dict[str, Any] = {}
        """The options for each environment's resets."""
        self.env_states = EnvStates()
        self.reserved: frozenset[bytes] = frozenset()
        """The names of a run's own simulators. No plain client may take one, or a client's, while it restarts."""
        self.fixed_numbers = 0
        """`env.count` if a client's number must follow from its environment and its seat alone, and otherwise 0."""
        self.tape_keeper: TapeKeeper | None = None
        self.most_clients = MAX_CLIENTS
        self._lost: dict[bytes, SimulatorStatus] = {}
        self._whole_groups: dict[bytes, tuple[StatesConnection, int]] = {}  # By the bytes of their clients' serials.
        self._free: list[int] = []
        self._serials = itertools.count(1)
        # By client number: its serial (0 once lost), the number of its group's first client, and its row.
        self._serial, self._leader, self._row = np.zeros((3, MAX_CLIENTS), np.int64)

    def check_hello(self, name: bytes, hello: messages.Hello, expected: ExpectedSpaces) -> Admission:
        """Validate a simulator's opening message, and return its contents for `admit`.

        Raise a `WireError` if it is malformed, uses a taken name, has spaces other than `expected` or is too large.
        """
        replaced = self.connections.get(name)
        count = _count_environments(hello)
        self._check_room(count, replaced, name in self.reserved)
        form = b"%s/%d/0" if hello.roles else b"%s/%d"
        idents = [{form % (name, number): number for number in group} for group in hello.groups]
        self._check_free(itertools.chain(*idents), replaced)
        return Admission(hello.incarnation, _checked_spaces(hello, count, expected), idents)

    def admit(self, name: bytes, admission: Admission) -> BatchedConnection:
        groups = [GroupState(*self._register(idents)) for idents in admission.groups]
        incarnation, spaces = admission.incarnation, admission.spaces
        if isinstance(spaces, dict):
            numbers = [list(idents.values()) for idents in admission.groups]
            register = partial(self._register_seats, name, numbers, groups)
            connection: BatchedConnection = GamesConnection(name, incarnation, groups, spaces, self.infos, register)
        else:
            connection = StatesConnection(name, incarnation, groups, spaces, self.infos)
            self._whole_groups |= {group.serials.tobytes(): (connection, index) for index, group in enumerate(groups)}
        connection.on_saved, connection.tape_keeper = self.env_states.note, self.tape_keeper
        self.connections[name] = connection
        for group, idents in enumerate(admission.groups):
            self.places |= {ident: (connection, group, row) for row, ident in enumerate(idents)}
        return connection

    def welcome(self, admission: Admission) -> messages.Welcome:
        numbers = [number for group in admission.groups for number in group.values()]
        saved = self.env_states.for_environments(numbers)
        tapes = {} if self.tape_keeper is None else self.tape_keeper.tapes_for(numbers)
        listed = {number: list(tape) for number, tape in tapes.items()}
        return messages.Welcome(self.run, admission.incarnation, self.params, saved, listed)

    def plain_connection(self, ident: bytes) -> PlainConnection | None:
        """Return the connection of a client that sends lists, or None if it is new. Raise if it may not join."""
        connection = self.connections.get(ident)
        if isinstance(connection, PlainConnection):
            return connection
        if connection is not None or ident in self.places or ident.partition(b"/")[0] in self.reserved:
            raise WireError(f"the name {brief_name(ident)} belongs to a simulator of the batched form")
        self._check_room(1, None)
        return None

    def admit_plain(self, ident: bytes) -> PlainConnection:
        connection = self.connections[ident] = PlainConnection(ident, *self._register({ident: 0}))
        self.places[ident] = connection, 0, 0
        return connection

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params
        for connection in self.connections.values():
            if isinstance(connection, BatchedConnection):
                connection.new_params = params

    def remove(self, connection: Connection, reason: str) -> None:
        """Remove a connection and its clients, and keep a simulator's last status for `statuses`."""
        if isinstance(connection, BatchedConnection):
            for group in connection.groups:
                self._whole_groups.pop(group.serials.tobytes(), None)
            self._lost[connection.name] = connection.status(reason)
            if len(self._lost) > MAX_CLIENTS:
                del self._lost[next(iter(self._lost))]
        del self.connections[connection.name]
        self._serial[connection.clients] = 0
        for client in connection.clients.tolist():
            del self.places[self.idents.pop(client)]
            if not self.fixed_numbers:
                heapq.heappush(self._free, client)

    def statuses(self, names: Iterable[str], owner: bytes = b"") -> dict[str, SimulatorStatus]:
        """Return the status of each named simulator that has ever connected. This is thread-safe."""
        return {name: status for name in names if (status := self._status(owner + name.encode()))}

    def _status(self, name: bytes) -> SimulatorStatus | None:
        connection = self.connections.get(name)
        return connection.status() if isinstance(connection, BatchedConnection) else self._lost.get(name)

    def is_stale(self, message: messages.Pulse) -> bool:
        """Whether a message came from one of the run's own simulators that has since been dropped or restarted."""
        current = getattr(self.connections.get(message.simulator), "incarnation", None)
        return message.incarnation != current and message.simulator in self.reserved and message.run == self.run

    def sender(self, message: messages.Pulse) -> BatchedConnection:
        """Return the connection that sent a message. Raise a `WireError` if it is unknown or has been replaced."""
        connection, is_ours = self.connections.get(message.simulator), message.run == self.run
        if isinstance(connection, BatchedConnection) and is_ours and message.incarnation == connection.incarnation:
            return connection
        raise WireError("its sender has not been welcomed by this master, or has since been given up on")

    def answer(self, batch: Batch, action: Arrays) -> Iterable[tuple[bytes, bytes]]:
        """Store a batch's actions, and return (connection name, message) for each group that now has them all."""
        if (whole := self._whole_groups.get(batch._serial.tobytes())) and all_true(batch.needs_action):
            connection, group = whole
            return [(connection.name, connection.answer_all(group, action))]
        return self._answer_rows(batch, action)

    def _answer_rows(self, batch: Batch, action: Arrays) -> Iterator[tuple[bytes, bytes]]:
        """Answer any rows of any clients, a run of one group's at a time."""
        clients = batch.client
        leaders = np.where(batch.needs_action & (self._serial[clients] == batch._serial), self._leader[clients], -1)
        edges = [0, *((leaders[1:] != leaders[:-1]).nonzero()[0] + 1).tolist(), len(leaders)]
        for start, stop in itertools.pairwise(edges):
            if start < stop and leaders[start] >= 0:
                connection, group, _ = self.places[self.idents[int(leaders[start])]]
                part = {path: array[start:stop] for path, array in action.items()}
                if message := connection.answer(group, self._row[clients[start:stop]], part):
                    yield connection.name, message

    def _check_room(self, count: int, replaced: Connection | None, reserved: bool = False) -> None:
        most = MAX_CLIENTS if reserved else self.most_clients
        if len(self.idents) + count - (0 if replaced is None else len(replaced.clients)) > most:
            reason = "" if most == MAX_CLIENTS else ", since it has no RAM for more"
            raise WireError(f"the master serves at most {most:,} clients{reason}")

    def _check_free(self, idents: Iterable[bytes], replaced: Connection | None) -> None:
        for ident in self.places.keys() & idents:
            if self.places[ident][0] is not replaced:
                raise WireError(f"another client is already called {brief_name(ident)}")

    def _register(self, idents: dict[bytes, int], joining: GroupState | None = None) -> tuple[Numbers, Numbers]:
        """Assign and return (reusable numbers, unique serials) for new clients. `joining` is their existing group."""
        numbers = []
        for ident, number in idents.items():
            if not self.fixed_numbers:
                number = heapq.heappop(self._free) if self._free else len(self.idents)
            self.idents[number] = ident
            numbers.append(number)
        clients = np.array(numbers, np.int64)
        leader, first_row = (clients[0], 0) if joining is None else (joining.clients[0], len(joining.clients))
        # With fixed numbers, a client's successor is the same client, and takes the replies that it was waiting for.
        serials = clients + 1 if self.fixed_numbers else np.fromiter(self._serials, np.int64, len(idents))
        self._serial[clients] = serials
        self._leader[clients], self._row[clients] = leader, first_row + np.arange(len(clients))
        clients.flags.writeable = serials.flags.writeable = False  # Every batch of the group shares them.
        return clients, serials

    def _register_seats(
        self, name: bytes, numbers: list[list[int]], groups: list[GroupState], group: int, seats: list[tuple[int, int]]
    ) -> tuple[Numbers, Numbers]:
        seats = [(numbers[group][place], seat) for place, seat in seats]
        idents = {b"%s/%d/%d" % (name, number, seat): seat * self.fixed_numbers + number for number, seat in seats}
        self._check_room(len(idents), None, name in self.reserved)
        self._check_free(idents, None)
        if self.fixed_numbers and max(idents.values()) >= MAX_CLIENTS:
            raise WireError(f"env.count times the most agents in one game must be at most {MAX_CLIENTS:,}")
        rows = enumerate(idents, len(groups[group].clients))
        self.places |= {ident: (self.connections[name], group, row) for row, ident in rows}
        return self._register(idents, groups[group])


def _count_environments(hello: messages.Hello) -> int:
    groups = hello.groups
    if not groups or not all(type(g) is list and g and all(type(n) is int for n in g) for g in groups):
        raise WireError(f"the groups are {brief(groups)}, not lists of environment numbers")
    if len(set().union(*groups)) != (count := sum(map(len, groups))):
        raise WireError("the groups name an environment twice")
    return count


def _checked_spaces(hello: messages.Hello, clients: int, expected: ExpectedSpaces) -> Spaces | dict[str, Spaces]:
    if isinstance(expected, Spaces) and hello.roles:
        raise WireError("its environments have several agents, but this master's have one")
    if isinstance(expected, Mapping) and hello.roles.keys() != expected.keys():
        raise WireError(f"its roles are {brief(list(hello.roles))}, but this master's are {brief(list(expected))}")
    if len(hello.roles) > _MOST_ROLES or not all(type(r) is str and type(d) is dict for r, d in hello.roles.items()):
        raise WireError(f"the roles are {brief(hello.roles)}, not a map from up to {_MOST_ROLES:,} names to spaces")
    most = MAX_ELEMENTS // max(1, len(hello.roles))
    roles = {
        role: _build_spaces(description, clients, expected[role] if isinstance(expected, Mapping) else expected, most)
        for role, description in (hello.roles or {"": hello.spaces}).items()
    }
    return roles if hello.roles else roles[""]


def _build_spaces(description: dict[str, Any], clients: int, expected: Spaces | None, most: int) -> Spaces:
    try:  # Building a box allocates its bounds, so none may be larger than is expected.
        spaces = Spaces.build(description, most if expected is None else max(map(elements, expected)))
        MaskLayout(spaces)
    except SpaceError as error:
        if expected is None:
            raise WireError(str(error)) from None
        spaces = None
    if spaces is None or (expected is not None and spaces != expected):
        raise WireError(f"its spaces are {brief(description)}, but this master's are {tuple(expected or ())}")
    if clients * Layout(spaces.action, "action").row_bytes > MAX_MESSAGE_BYTES:
        raise WireError(f"its clients' actions would take more than {MAX_MESSAGE_BYTES:,} bytes")
    return spaces
