"""The client table: who is connected, under which numbers. It knows no socket and no clock."""

import heapq
import itertools
import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.errors import brief_name
from simmaster.master.admission import Admission, Expected, count_environments, read_spaces
from simmaster.master.batch import Batch
from simmaster.master.batched_peer import BatchedPeer, Group
from simmaster.master.env_states import EnvStates
from simmaster.master.games_peer import GamesPeer
from simmaster.master.peer import Numbers, Peer
from simmaster.master.plain_peer import PlainPeer
from simmaster.master.states_peer import StatesPeer
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.infos import InfoColumns
from simmaster.wire.layout import Arrays


class ClientTable:
    """Numbers the clients of each peer, and finds the peer for each message and each action."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(8)
        """Tells this master's simulators from those of an earlier one at the same address."""
        self.peers: dict[bytes, Peer] = {}
        self.idents: dict[int, bytes] = {}
        """Each client's name, by number."""
        self.places: dict[bytes, tuple[Peer, int, int]] = {}
        """Each client's peer, group and row, by name."""
        self.infos = InfoColumns()
        """Shared by every peer, so that their columns can be joined. Its keys are those taken from plain requests."""
        self.params: dict[str, Any] = {}
        """The options for each environment's resets."""
        self.env_states = EnvStates()
        self.reserved: frozenset[bytes] = frozenset()
        """The names of a run's own simulators. No plain client may take one, or a client's, while it restarts."""
        self.fixed_numbers = 0
        """The run's environments, if a client's number must follow from its environment's and its seat alone."""
        self.most_clients = MAX_CLIENTS
        self._free: list[int] = []
        self._serials = itertools.count(1)
        # The same for arrays of clients: the serial (0 once lost), the number of the group's first client, and the row.
        self._serial, self._leader, self._row = np.zeros((3, MAX_CLIENTS), np.int64)

    def check(self, name: bytes, hello: messages.Hello, expected: Expected) -> Admission:
        """Refuse a hello that is malformed, takes another's name, has other spaces than `expected` or is too large."""
        replaced, count = self.peers.get(name), count_environments(hello)
        self._check_room(count, replaced, name in self.reserved)
        form = b"%s/%d/0" if hello.roles else b"%s/%d"
        idents = [{form % (name, number): number for number in group} for group in hello.groups]
        self._check_free(itertools.chain(*idents), replaced)
        return Admission(hello.incarnation, read_spaces(hello, count, expected), idents)

    def admit(self, name: bytes, admission: Admission) -> BatchedPeer:
        """Add a simulator whose name is free."""
        groups, spaces = [Group(*self._enrol(idents)) for idents in admission.groups], admission.spaces
        if isinstance(spaces, dict):
            enrol = partial(self._enrol_seats, name, [list(idents.values()) for idents in admission.groups], groups)
            peer: BatchedPeer = GamesPeer(name, admission.incarnation, groups, spaces, self.infos, enrol)
        else:
            peer = StatesPeer(name, admission.incarnation, groups, spaces, self.infos)
        self.peers[name], peer.on_saved = peer, self.env_states.note
        for group, idents in enumerate(admission.groups):
            self.places |= {ident: (peer, group, row) for row, ident in enumerate(idents)}
        return peer

    def welcome(self, admission: Admission) -> messages.Welcome:
        """The reply to a hello that has been admitted."""
        saved = self.env_states.for_environments(number for group in admission.groups for number in group.values())
        return messages.Welcome(self.run, admission.incarnation, self.params, saved)

    def plain_peer(self, ident: bytes) -> PlainPeer | None:
        """The plain client of that name, or None if the name is free."""
        peer = self.peers.get(ident)
        if isinstance(peer, PlainPeer):
            return peer
        if peer is not None or ident in self.places or ident.partition(b"/")[0] in self.reserved:
            raise WireError(f"the name {brief_name(ident)} belongs to a simulator of the batched form")
        self._check_room(1, None)
        return None

    def admit_plain(self, ident: bytes) -> PlainPeer:
        """Add a plain client whose name is free."""
        peer = self.peers[ident] = PlainPeer(ident, *self._enrol({ident: 0}))
        self.places[ident] = peer, 0, 0
        return peer

    def set_params(self, params: dict[str, Any]) -> None:
        """Send these to each simulator of the batched form, present or to come."""
        self.params = params
        for peer in self.peers.values():
            if isinstance(peer, BatchedPeer):
                peer.new_params = params

    def remove(self, peer: Peer) -> None:
        """Forget a peer and its clients."""
        del self.peers[peer.name]
        self._serial[peer.clients] = 0
        for client in peer.clients.tolist():
            del self.places[self.idents.pop(client)]
            if not self.fixed_numbers:
                heapq.heappush(self._free, client)

    def is_last_word(self, message: messages.Pulse) -> bool:
        """Whether it was on its way when one of the run's own simulators was given up on."""
        current = getattr(self.peers.get(message.simulator), "incarnation", None)
        return message.incarnation != current and message.simulator in self.reserved and message.run == self.run

    def sender(self, message: messages.Pulse) -> BatchedPeer:
        """The simulator that sent a pulse or states. One of an earlier run or incarnation is a `WireError`."""
        peer = self.peers.get(message.simulator)
        if not isinstance(peer, BatchedPeer) or message.run != self.run or message.incarnation != peer.incarnation:
            raise WireError("its sender has not been welcomed by this master, or has since been given up on")
        return peer

    def answer(self, batch: Batch, action: Arrays) -> Iterator[tuple[bytes, bytes]]:
        """Note the actions for the rows that need one, and give (peer, message) for each group now complete."""
        clients = batch.client
        leaders = np.where(batch.needs_action & (self._serial[clients] == batch._serial), self._leader[clients], -1)
        edges = [0, *(np.flatnonzero(leaders[1:] != leaders[:-1]) + 1).tolist(), len(leaders)]
        for start, stop in itertools.pairwise(edges):
            if start < stop and leaders[start] >= 0:
                peer, group, _ = self.places[self.idents[int(leaders[start])]]
                part = {path: array[start:stop] for path, array in action.items()}
                if message := peer.answer(group, self._row[clients[start:stop]], part):
                    yield peer.name, message

    def _check_room(self, count: int, replaced: Peer | None, reserved: bool = False) -> None:
        most = MAX_CLIENTS if reserved else self.most_clients
        if len(self.idents) + count - (0 if replaced is None else len(replaced.clients)) > most:
            reason = "" if most == MAX_CLIENTS else ", since it has no memory for more"
            raise WireError(f"the master serves at most {most:,} clients{reason}")

    def _check_free(self, idents: Iterable[bytes], replaced: Peer | None) -> None:
        for ident in self.places.keys() & idents:
            if self.places[ident][0] is not replaced:
                raise WireError(f"another client is already called {brief_name(ident)}")

    def _enrol(self, idents: dict[bytes, int], joining: Group | None = None) -> tuple[Numbers, Numbers]:
        numbers = []
        for ident, number in idents.items():
            if not self.fixed_numbers:
                number = heapq.heappop(self._free) if self._free else len(self.idents)
            self.idents[number] = ident
            numbers.append(number)
        clients = np.array(numbers, np.int64)
        leader, first_row = (clients[0], 0) if joining is None else (joining.clients[0], len(joining.clients))
        self._serial[clients] = serials = np.fromiter(self._serials, np.int64, len(idents))
        self._leader[clients], self._row[clients] = leader, first_row + np.arange(len(clients))
        clients.flags.writeable = serials.flags.writeable = False  # Every batch of the group shares them.
        return clients, serials

    def _enrol_seats(
        self, name: bytes, numbers: list[list[int]], groups: list[Group], group: int, seats: list[tuple[int, int]]
    ) -> tuple[Numbers, Numbers]:
        seats = [(numbers[group][place], seat) for place, seat in seats]
        idents = {b"%s/%d/%d" % (name, number, seat): seat * self.fixed_numbers + number for number, seat in seats}
        self._check_room(len(idents), None, name in self.reserved)
        self._check_free(idents, None)
        if self.fixed_numbers and max(idents.values()) >= MAX_CLIENTS:
            raise WireError(f"env.count times the most agents in one game must be at most {MAX_CLIENTS:,}")
        rows = enumerate(idents, len(groups[group].clients))
        self.places |= {ident: (self.peers[name], group, row) for row, ident in rows}
        return self._enrol(idents, groups[group])
