"""`Lockstep`: what stands between a deterministic run's simulators and its collector, so that timing decides nothing.

It gives the collector the simulators' batches in a fixed order. It also records the replies, from which a new simulator
rebuilds its environments. So the collector sees no sign of a simulator's death, or of a resume.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simmaster.config.schema import MAX_CLIENTS
from simmaster.master.batch import Batch, by_client, environments_of, join
from simmaster.master.connection import Connection, Numbers
from simmaster.spaces.layout import Arrays
from simmaster.training.collector import Collector, Hooks, Source
from simmaster.training.tapes import GroupNotes, Tapes
from simmaster.wire.messages import Report
from simmaster.wire.tapes import Tape

_NOT_AWAITED = -1
# In a row, with no report between. A failure that a replay meets again is the environment's own, but SIGKILL may come
# twice by chance.
_MOST_FAILURES, _MOST_KILLS = 1, 2


class Lockstep:
    """Releases observations one team (a fixed range of environments) at a time, while the other teams step.

    An environment's number is its first client's. The master's thread uses it.
    """

    source: Source
    """The master's server. It must be set before the master starts."""

    def __init__(self, collector: Collector, teams: Sequence[range], tapes: Tapes) -> None:
        self._collector, self._teams, self._tapes, self._count = collector, teams, tapes, teams[-1].stop
        self._held: list[list[Batch]] = [[] for _ in teams]
        self._notes: list[list[GroupNotes]] = [[] for _ in teams]  # They came with those batches.
        self._come: list[set[int]] = [set() for _ in teams]  # The environments in those batches.
        self._next, self._owes_replies = 0, True
        self._team_of = np.repeat(np.arange(len(teams)), list(map(len, teams)))
        self._awaited_by = self._team_of.copy()
        """By environment, the team that awaits its next report. None does while it waits for actions."""
        self._away = set(range(self._count))
        """The environments whose present simulator has yet to report."""
        self._failures: Counter[bytes] = Counter()  # By simulator, since it last reported.

    def add(self, batch: Batch) -> None:
        """Hold one group's batch until its team's turn. A rebuilt group may repeat its last, which is dropped."""
        environments = environments_of(batch).tolist()
        self._away.difference_update(environments)
        if (team := self._awaited_by[environments[0]]) != _NOT_AWAITED:
            self._held[team].append(batch)
            self._come[team].update(environments)

    def advance(self, hooks: Hooks) -> None:
        """Give the collector each team whose turn has come. Nothing happens while any simulator is away."""
        if self._away:
            return
        self._collector.began = True
        if self._owes_replies or self._collector.is_paused or not self._has_next_team_come():
            self._collector.step((), self, hooks)  # Whatever has waited for a learner comes first.
        while not self._collector.is_paused and self._has_next_team_come():
            self._collector.step(self._take(), self, hooks)

    def lose(self, connection: Connection) -> None:
        """Wait for a lost simulator's successor, which will take its last step again, unless that keeps failing."""
        numbers, name = self._environments_in(connection.clients.tolist()), connection.name
        if self._away.isdisjoint(numbers):
            self._failures[name] = 0
        self._failures[name] += 1
        if self._failures[name] > (_MOST_KILLS if connection.was_killed else _MOST_FAILURES):
            self._collector.lose_exactness(f"simulator {name.decode()} failed again during its replay.")
        self._away.update(numbers)
        for held, notes, come in zip(self._held, self._notes, self._come, strict=True):
            held[:] = [batch for batch in held if environments_of(batch)[0] not in numbers]
            notes[:] = [each for each in notes if each.clients[0] not in numbers]
            come.difference_update(numbers)

    # As the collector's source.

    def reply_batch(self, batch: Batch, actions: Arrays) -> None:
        self.source.reply_batch(batch, actions)
        self._tapes.record(batch, actions)
        self._awaited_by[:] = self._team_of  # All that wait for actions get them together.
        self._owes_replies = False

    def client_name(self, client: int) -> str:
        return self.source.client_name(client)

    # For the master's table of clients to call.

    def tapes_for(self, numbers: Sequence[int]) -> dict[int, Tape]:
        """Return a new simulator's tapes, or none if its environments must begin new episodes."""
        if (problem := self.why_unreplayable(numbers) or self._collector.why_inexact) is None:
            return {number: self._tapes.tape_of(number) for number in numbers}
        self.begin_anew(numbers, problem)
        return {}

    def note_report(self, numbers: Numbers, report: Report) -> None:
        if (team := self._awaited_by[numbers[0]]) != _NOT_AWAITED:
            self._notes[team].append(GroupNotes(numbers, report.bookmarks, report.returns_so_far))

    def begin_anew(self, clients: Sequence[int], cause: str) -> None:
        """Give up the episodes in these clients' environments, as a run that is not deterministic does."""
        numbers = self._environments_in(clients)
        self._collector.lose_exactness(cause)
        self._collector.forget(np.flatnonzero(np.isin(np.arange(MAX_CLIENTS) % self._count, numbers)))
        self._awaited_by[numbers] = self._team_of[numbers]

    # For checkpoints.

    def why_unreplayable(self, numbers: Sequence[int] = ()) -> str | None:
        """Say why one of these environments, or by default one of them all, could not be replayed now."""
        if too_long := self._tapes.too_long(numbers or range(self._count)):
            return (
                f"environment {too_long[0]} would have to replay over {self._tapes.most_actions:,} actions, which is "
                "more than are kept. Give its episodes a time limit, or declare complete_state."
            )
        return None

    def live_state(self) -> dict[str, Any]:
        """Return all but the rows that are held, which the simulators will give again."""
        return {"next": self._next, "awaited_by": self._awaited_by, "tapes": self._tapes.live_state()}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        self._next, self._awaited_by[:] = state["next"], state["awaited_by"]
        self._tapes.load_live_state(state["tapes"])

    def _has_next_team_come(self) -> bool:
        return len(self._come[self._next]) == len(self._teams[self._next])

    def _take(self) -> list[Batch]:
        """Return the next team's rows as one batch for each policy, in the order of their clients."""
        index, team, held = self._next, self._teams[self._next], self._held[self._next]
        self._tapes.settle(team, held, self._notes[index])
        self._held[index], self._come[index], self._notes[index] = [], set(), []
        self._next, self._owes_replies = (index + 1) % len(self._teams), True
        self._awaited_by[team.start : team.stop] = _NOT_AWAITED
        if len(held) == 1 and held[0].environment is None:  # One group of single agents is in that order already.
            return held
        policies = sorted({batch.policy for batch in held})
        return [by_client(join([batch for batch in held if batch.policy == name])) for name in policies]

    def _environments_in(self, clients: Sequence[int]) -> list[int]:
        return [client for client in clients if client < self._count]
