"""The client table: who is connected, under which numbers. It knows no socket and no clock."""

import heapq
import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from simmaster.errors import brief
from simmaster.master.batch import Batch
from simmaster.master.peers import BatchedPeer, Numbers
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.layout import Arrays
from simmaster.wire.spaces import SpaceError, Spaces

MAX_CLIENTS = 1 << 16


@dataclass
class Admission:
    """A hello that has been checked."""

    incarnation: int
    spaces: Spaces
    groups: list[list[int]]


class ClientTable:
    """Numbers the clients of each peer, turns their messages into batches and their actions into messages."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(8)
        """Tells this master's simulators from those of an earlier one at the same address."""
        self.peers: dict[bytes, BatchedPeer] = {}
        self.idents: dict[int, bytes] = {}
        """Each client's name, by number."""
        self._free: list[int] = []
        self._serials = itertools.count(1)
        # By client: its serial (0 once lost), its group's key in `_groups`, and its row in that group.
        self._serial, self._group, self._row = np.zeros((3, MAX_CLIENTS), np.int64)
        self._groups: dict[int, tuple[BatchedPeer, int]] = {}

    def check(self, name: bytes, hello: messages.Hello) -> Admission:
        """Refuse a hello that is malformed or would pass the limit on clients."""
        groups = hello.groups
        if not groups or not all(type(g) is list and g and all(type(n) is int for n in g) for g in groups):
            raise WireError(f"the groups are {brief(groups)}, not lists of environment numbers")
        numbers = [number for group in groups for number in group]
        if len(set(numbers)) != len(numbers):
            raise WireError("the groups name an environment twice")
        replaced = len(self.peers[name].clients) if name in self.peers else 0
        if len(self.idents) - replaced + len(numbers) > MAX_CLIENTS:
            raise WireError(f"the master serves at most {MAX_CLIENTS:,} clients")
        try:
            return Admission(hello.incarnation, Spaces.build(hello.spaces), groups)
        except SpaceError as error:
            raise WireError(str(error)) from None

    def admit(self, name: bytes, admission: Admission) -> bytes:
        """Add a simulator whose name is free, and give its welcome."""
        groups = [self._enrol([b"%s/%d" % (name, number) for number in numbers]) for numbers in admission.groups]
        peer = self.peers[name] = BatchedPeer(name, admission.incarnation, admission.spaces, groups)
        for index, (clients, _) in enumerate(groups):
            self._groups[int(clients[0])] = peer, index
            self._group[clients], self._row[clients] = clients[0], np.arange(len(clients))
        return messages.encode(messages.Welcome(self.run, admission.incarnation))

    def remove(self, name: bytes) -> None:
        """Forget a peer and its clients."""
        clients = self.peers.pop(name).clients
        self._serial[clients] = 0
        for client in clients.tolist():
            del self.idents[client]
            self._groups.pop(client, None)
            heapq.heappush(self._free, client)

    def receive(self, message: messages.Pulse) -> Batch | None:
        """Take a pulse or a group's states. One from an earlier run or incarnation is a `WireError`."""
        peer = self.peers.get(message.simulator)
        if peer is None or message.run != self.run or message.incarnation != peer.incarnation:
            raise WireError("its sender has not been welcomed by this master, or has since been given up on")
        batch = peer.receive(message) if isinstance(message, messages.States) else None
        peer.silent_seconds = None
        return batch

    def answer(self, clients: Numbers, serials: Numbers, action: Arrays) -> Iterator[tuple[bytes, bytes]]:
        """Note the clients' actions, and give (peer, message) for each group that is now complete."""
        # Lost clients get a group of their own, which nothing is sent to.
        keys = np.where(self._serial[clients] == serials, self._group[clients], -1)
        edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
        for start, stop in itertools.pairwise(edges):
            if start < stop and keys[start] >= 0:
                peer, index = self._groups[int(keys[start])]
                part = {path: array[start:stop] for path, array in action.items()}
                if message := peer.answer(index, self._row[clients[start:stop]], part):
                    yield peer.name, message

    def overdue(self, seconds: float, limit: float) -> list[bytes]:
        """Count `seconds` against the peers that the master waits for, and give those now past `limit`."""
        late = []
        for peer in self.peers.values():
            if peer.silent_seconds is None or not peer.awaited:
                peer.silent_seconds = 0.0
            else:
                peer.silent_seconds += seconds
                if peer.silent_seconds > limit:
                    late.append(peer.name)
        return late

    def _enrol(self, idents: list[bytes]) -> tuple[Numbers, Numbers]:
        numbers = []
        for ident in idents:
            numbers.append(heapq.heappop(self._free) if self._free else len(self.idents))
            self.idents[numbers[-1]] = ident
        clients = np.array(numbers, np.int64)
        self._serial[clients] = serials = np.fromiter(self._serials, np.int64, len(idents))
        clients.flags.writeable = serials.flags.writeable = False  # Every batch of the group shares them.
        return clients, serials
