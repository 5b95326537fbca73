"""The client table: who is connected, under which numbers. It knows no socket and no clock."""

import heapq
import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.errors import brief
from simmaster.master.batch import Batch
from simmaster.master.batched_peer import BatchedPeer
from simmaster.master.peer import Numbers, Peer
from simmaster.master.plain_peer import PlainPeer
from simmaster.wire import messages
from simmaster.wire.codec import MAX_MESSAGE_BYTES, WireError
from simmaster.wire.infos import InfoColumns
from simmaster.wire.layout import Arrays, Layout
from simmaster.wire.masks import MaskLayout
from simmaster.wire.spaces import MAX_ELEMENTS, SpaceError, Spaces, elements


@dataclass
class Admission:
    """A hello that has been checked."""

    incarnation: int
    spaces: Spaces
    groups: list[dict[bytes, int]]
    """For each group, its clients' idents and their environments' numbers."""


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
        self.reserved: frozenset[bytes] = frozenset()
        """The names of a run's own simulators. No plain client may take one, or a client's, while it restarts."""
        self.fixed_numbers = False
        """A client's number is its environment's, whenever it joins. Only for a run with no outside simulators."""
        self.most_clients = MAX_CLIENTS
        self._free: list[int] = []
        self._serials = itertools.count(1)
        # The same for arrays of clients: the serial (0 once lost), the number of the group's first client, and the row.
        self._serial, self._leader, self._row = np.zeros((3, MAX_CLIENTS), np.int64)

    def check(self, name: bytes, hello: messages.Hello, expected: Spaces | None) -> Admission:
        """Refuse a hello that is malformed, takes another's name, has other spaces than `expected` or is too large."""
        groups, replaced = hello.groups, self.peers.get(name)
        if not groups or not all(type(g) is list and g and all(type(n) is int for n in g) for g in groups):
            raise WireError(f"the groups are {brief(groups)}, not lists of environment numbers")
        self._check_room(count := sum(map(len, groups)), replaced, name in self.reserved)
        idents = [{b"%s/%d" % (name, number): number for number in group} for group in groups]
        everyone = set(itertools.chain(*idents))
        if len(everyone) != count:
            raise WireError("the groups name an environment twice")
        for ident in everyone & self.places.keys():
            if self.places[ident][0] is not replaced:
                raise WireError(f"another client is already called {brief(ident)}")
        return Admission(hello.incarnation, _build_spaces(hello.spaces, count, expected), idents)

    def admit(self, name: bytes, admission: Admission) -> BatchedPeer:
        """Add a simulator whose name is free."""
        groups = [self._enrol(idents) for idents in admission.groups]
        peer = self.peers[name] = BatchedPeer(name, admission.incarnation, admission.spaces, groups, self.infos)
        for group, idents in enumerate(admission.groups):
            self.places |= {ident: (peer, group, row) for row, ident in enumerate(idents)}
        return peer

    def plain_peer(self, ident: bytes) -> PlainPeer | None:
        """The plain client of that name, or None if the name is free."""
        peer = self.peers.get(ident)
        if isinstance(peer, PlainPeer):
            return peer
        if peer is not None or ident in self.places or ident.partition(b"/")[0] in self.reserved:
            raise WireError(f"the name {brief(ident)} belongs to a simulator of the batched form")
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
        leaders = np.where(batch.needs_action & (self._serial[clients] == batch.serial), self._leader[clients], -1)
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

    def _enrol(self, idents: dict[bytes, int]) -> tuple[Numbers, Numbers]:
        numbers = []
        for ident, number in idents.items():
            if not self.fixed_numbers:
                number = heapq.heappop(self._free) if self._free else len(self.idents)
            self.idents[number] = ident
            numbers.append(number)
        clients = np.array(numbers, np.int64)
        self._serial[clients] = serials = np.fromiter(self._serials, np.int64, len(idents))
        self._leader[clients], self._row[clients] = clients[0], np.arange(len(clients))
        clients.flags.writeable = serials.flags.writeable = False  # Every batch of the group shares them.
        return clients, serials


def _build_spaces(description: dict[str, Any], clients: int, expected: Spaces | None) -> Spaces:
    try:  # Building a box allocates its bounds, so none may be larger than is expected.
        spaces = Spaces.build(description, MAX_ELEMENTS if expected is None else max(map(elements, expected)))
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
