"""`Lockstep`: reordering the simulators' batches into a fixed order, so that a deterministic run ignores timing."""

from collections.abc import Sequence

import numpy as np

from simmaster.master.batch import Batch, by_client, environments_of, join
from simmaster.training.rollout_buffer import Clients


class Lockstep:
    """Releases observations one team (a fixed range of environments) at a time, while the other teams step."""

    def __init__(self, teams: Sequence[range]) -> None:
        self._teams = teams
        self._held: list[list[Batch]] = [[] for _ in teams]
        self._next = 0

    def add(self, batch: Batch) -> None:
        """Buffer a batch's rows until `take` reaches their team."""
        environments = environments_of(batch)
        for team, held in zip(self._teams, self._held, strict=True):
            if (members := (environments >= team.start) & (environments < team.stop)).any():
                held.append(batch.select(members))

    def take(self) -> list[Batch]:
        """Return the next team's rows as one batch for each policy, or nothing until all of them have come."""
        held = self._held[self._next]
        if len(set().union(*(environments_of(batch).tolist() for batch in held))) < len(self._teams[self._next]):
            return []
        self._held[self._next], self._next = [], (self._next + 1) % len(self._teams)
        policies = sorted({batch.policy for batch in held})
        return [by_client(join([batch for batch in held if batch.policy == name])) for name in policies]

    def forget(self, clients: Clients) -> None:
        """Drop lost clients' rows. Their team waits for replacements."""
        for held in self._held:
            remaining = (batch.select(~np.isin(batch.client, clients)) for batch in held)
            held[:] = [batch for batch in remaining if len(batch)]
