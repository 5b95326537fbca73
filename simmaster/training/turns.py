"""The order in which a deterministic run hears its clients, whatever the order in which they speak."""

from collections.abc import Sequence

import numpy as np

from simmaster.master.batch import Batch
from simmaster.master.memory import Clients


class Turns:
    """Teams of clients take turns. Each is heard whole and in order, while the other steps its environments."""

    def __init__(self, teams: Sequence[range]) -> None:
        self._teams = teams
        self._held: list[list[Batch]] = [[] for _ in teams]
        self._next = 0

    def add(self, batch: Batch) -> None:
        """Hold rows until their team's turn."""
        for team, held in zip(self._teams, self._held, strict=True):
            if (members := (batch.client >= team.start) & (batch.client < team.stop)).any():
                held.append(batch.select(members))

    def take(self) -> Batch | None:
        """The next team's rows, once all of them have come."""
        held = self._held[self._next]
        if sum(map(len, held)) < len(self._teams[self._next]):
            return None
        self._held[self._next], self._next = [], (self._next + 1) % len(self._teams)
        return Batch.join(held).by_client()

    def forget(self, clients: Clients) -> None:
        """Drop the lost clients' rows. Their team waits for their successors."""
        for held in self._held:
            remaining = (batch.select(~np.isin(batch.client, clients)) for batch in held)
            held[:] = [batch for batch in remaining if len(batch)]
