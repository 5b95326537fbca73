"""`Tapes`: recording each environment's latest bookmark and its actions since then, on a deterministic run's master."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.master.batch import Batch, environments_of
from simmaster.spaces.layout import Arrays
from simmaster.wire.tapes import ActionRecords, Tape, add_checksums, checksums_of_returns

MOST_STEPS = 100_000
_MOST_BYTES = 200 << 20  # Of all the tapes' actions, which must fit in one message.


class GroupNotes(NamedTuple):
    """What a group's report adds to its tapes. `clients` begins with its environments' numbers."""

    clients: NDArray[np.int64]
    bookmarks: Mapping[int, bytes]
    returns: bytes


class Tapes:
    """Holds a tape for each of `count` environments. One that outgrows the limits is no use until its next bookmark."""

    def __init__(self, count: int, mapping: PolicyMapping) -> None:
        self._records, agents = ActionRecords(mapping.roles), sum(map(mapping.seats, mapping.spaces))
        self.most_actions = min(MOST_STEPS * agents, _MOST_BYTES // count // self._records.dtype.itemsize)
        # By time and then by environment, so that rows which no episode reaches take no RAM. The last takes overflow.
        self._actions = np.zeros((self.most_actions + 1, count), self._records.dtype)
        self._bookmarks = [b""] * count
        # By environment: the actions that have been sent, and those whose results the collector has seen.
        self._sent, self._settled = np.zeros((2, count), np.int64)
        self._checksums = np.full(count, -1)
        self._unsummed: dict[range, tuple[Sequence[Batch], Sequence[GroupNotes]]] = {}

    def record(self, batch: Batch, action: Arrays) -> None:
        """Add the actions that are being sent to a batch's clients."""
        if batch.environment is None:
            self._append(batch.client, self._records.encode(batch.policy, action))
            return
        seats = batch.client // len(self._sent)
        records = self._records.encode(batch.policy, action, seats)
        for seat in set(seats.tolist()):  # A seat has one row in each environment at most.
            self._append(batch.environment[seats == seat], records[seats == seat])

    def settle(self, team: range, batches: Sequence[Batch], notes: Sequence[GroupNotes]) -> None:
        """Note that the collector is seeing these results of a team's last actions."""
        for each in notes:
            for number, bookmark in each.bookmarks.items():
                self._bookmarks[number], self._sent[number] = bookmark, 0
        self._settled[team.start : team.stop] = self._sent[team.start : team.stop]
        self._unsummed[team] = batches, notes

    def too_long(self, numbers: Sequence[int]) -> list[int]:
        """Return those of these environments whose tapes have outgrown the limits."""
        return [number for number in numbers if self._sent[number] > self.most_actions]

    def tape_of(self, number: int) -> Tape:
        self._compute_checksums()
        actions, settled = self._actions[: self._sent[number], number], self._settled[number]
        checksum = int(self._checksums[number]) if self._checksums[number] >= 0 else None
        return Tape(self._bookmarks[number], actions[:settled].tobytes(), checksum, actions[settled:].tobytes())

    def live_state(self) -> list[list[Any]]:
        return [list(self.tape_of(number)) for number in range(len(self._sent))]

    def load_live_state(self, tapes: Sequence[Sequence[Any]]) -> None:
        for number, (bookmark, settled, checksum, pending) in enumerate(tapes):
            actions = self._records.split(settled + pending)
            self._bookmarks[number], self._checksums[number] = bookmark, -1 if checksum is None else checksum
            self._sent[number], self._settled[number] = len(actions), len(self._records.split(settled))
            self._actions[: len(actions), number] = actions

    def _append(self, environments: NDArray[np.int64], records: NDArray[np.void]) -> None:
        places = self._sent[environments]
        self._actions[np.minimum(places, self.most_actions), environments] = records
        self._sent[environments] = places + 1

    def _compute_checksums(self) -> None:
        """Compute the checksums only when they are wanted, since that would otherwise slow every step."""
        while self._unsummed:
            batches, notes = self._unsummed.popitem()[1]
            for each in notes:
                checksums = checksums_of_returns(each.returns)
                self._checksums[each.clients[: len(checksums)]] = checksums
            for batch in batches:
                add_checksums(self._checksums, environments_of(batch), batch.observation, batch.needs_action)
