"""What a master has heard of each simulator, for whoever keeps that simulator going."""

from collections.abc import Iterable
from typing import NamedTuple

from simmaster.config.schema import MAX_CLIENTS
from simmaster.master.batched_peer import BatchedPeer
from simmaster.master.clients import ClientTable
from simmaster.master.peer import Peer


class Presence(NamedTuple):
    """Of the latest simulator of some name to say hello."""

    incarnation: int
    steps: int
    lost: str | None = None
    """Why the master has given up on it."""
    episodes: int = 0


class Roll:
    """The master's thread writes it, and any thread may `call` it."""

    def __init__(self, table: ClientTable) -> None:
        self._table = table
        self._lost: dict[bytes, Presence] = {}

    def note_loss(self, peer: Peer, reason: str) -> None:
        """Before the peer leaves the table."""
        if isinstance(peer, BatchedPeer):
            self._lost[peer.name] = Presence(peer.incarnation, peer.steps, reason, peer.episodes)
            if len(self._lost) > MAX_CLIENTS:
                del self._lost[next(iter(self._lost))]

    def call(self, names: Iterable[str], owner: bytes = b"") -> dict[str, Presence]:
        """Those that it has never heard of are left out."""
        return {name: found for name in names if (found := self._find(owner + name.encode()))}

    def _find(self, name: bytes) -> Presence | None:
        peer = self._table.peers.get(name)
        if isinstance(peer, BatchedPeer):
            return Presence(peer.incarnation, peer.steps, None, peer.episodes)
        return self._lost.get(name)
