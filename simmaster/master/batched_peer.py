"""A simulator that speaks the batched form: its groups take turns with the master."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.master.batch import Batch
from simmaster.master.peer import NotOwed, Numbers, Peer
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.layout import Arrays, Layout


@dataclass
class Group:
    """Its arrays have a row for each of its clients."""

    clients: Numbers
    serials: Numbers
    owed: NDArray[np.bool_] = field(init=False)
    between: NDArray[np.bool_] = field(init=False)
    """The client has no episode under way, so its next state must begin one."""
    sequence: int = -1
    waited: float = 0.0
    """Since its latest report."""
    stepping: bool = False
    """Its actions have been sent, and its next report has not come."""

    def __post_init__(self) -> None:
        self.owed, self.between = np.zeros_like(self.clients, bool), np.ones_like(self.clients, bool)


class BatchedPeer(Peer):
    """Checks that each group reports in turn, and gathers its actions until all are there."""

    def __init__(self, name: bytes, incarnation: int, groups: Sequence[Group]) -> None:
        super().__init__(name, np.concatenate([group.clients for group in groups]))
        self.incarnation, self._groups = incarnation, groups
        self.new_params: dict[str, Any] = {}
        """To go with its next actions."""
        self.on_saved: Callable[[dict[int, bytes]], None] = lambda states: None
        self.episodes = 0
        """How many it has finished."""
        self._played = 0

    @property
    def awaited(self) -> bool:
        """Also before its first report."""
        return any(group.stepping or group.sequence < 0 for group in self._groups)

    @property
    def steps(self) -> int:
        """The most that any of its groups has taken."""
        return max(self._played // len(self.clients), *(group.sequence for group in self._groups))

    def note_play(self, steps: int, seconds: float) -> None:
        """A worker steps by itself, and only says so."""
        self._played, self.quiet_seconds = self._played + steps, None
        self._note_work(seconds)

    def overlooked(self, seconds: float, patience: float) -> list[int]:
        """Each group has its own wait: another's traffic must not hide one that is stuck."""
        clients = []
        for group in self._groups:
            group.waited += seconds
            if group.waited - seconds < patience <= group.waited:
                clients += group.clients[group.owed].tolist()
        return clients

    def receive(self, report: messages.Pulse) -> list[Batch]:
        """Check a report against what its group declared and where it stands. It makes a batch for each policy."""
        if isinstance(report, messages.Saved):
            self.on_saved(report.saved)
        if not isinstance(report, messages.Report):
            self.quiet_seconds = None
            return []
        if not 0 <= report.group < len(self._groups):
            raise WireError(f"there is no group {report.group}")
        group = self._groups[report.group]
        if report.sequence != group.sequence + 1 or group.owed.any():
            raise WireError(f"group {report.group} sent states {report.sequence} out of turn")
        batches = self._read(report)
        group.sequence, group.stepping, group.waited, self.quiet_seconds = report.sequence, False, 0.0, None
        self._note_work(report.seconds)
        self.episodes += len(report.episodes)
        return batches

    def answer(self, group: int, rows: Numbers, action: Arrays) -> bytes | None:
        """See `Peer`. Actions that do not fit the space are a `SpaceError`."""
        if not self._groups[group].owed[rows].all():
            raise NotOwed
        layout, arrays, places = self._room_for(group, rows)
        layout.write_rows(arrays, places, action)
        return self._settle(group, rows)

    def answer_one(self, group: int, row: int, action: object) -> bytes | None:
        """See `answer`."""
        if not self._groups[group].owed[row]:
            raise NotOwed
        layout, arrays, place = self._room_for(group, row)
        layout.write(arrays, place, action)
        return self._settle(group, row)

    @abstractmethod
    def _read(self, report: messages.Report) -> list[Batch]:
        """Check the whole report, and only then note who is `owed` an action and who is `between` episodes."""

    @abstractmethod
    def _room_for(self, group: int, rows: Any) -> tuple[Layout, Arrays, Any]:
        """Where the actions of one row, or of several with one policy, are gathered."""

    @abstractmethod
    def _gathered(self, group: int) -> dict[str, Any]:
        """All of a group's actions, checked."""

    def _note_work(self, seconds: float) -> None:
        self.busy_seconds += seconds if 0 < seconds < 1e9 else 0.0

    def _settle(self, index: int, rows: Numbers | int) -> bytes | None:
        group = self._groups[index]
        group.owed[rows] = False
        if group.owed.any():
            return None
        action = self._gathered(index)
        group.stepping, self.quiet_seconds = True, None
        params, self.new_params = self.new_params, {}
        return messages.encode(messages.Actions(self.incarnation, index, group.sequence, action, params))


def is_episode(score: object, length: object, shortest: int) -> bool:
    """Whether these, from anyone, can be a return and a length."""
    return isinstance(score, int | float) and abs(score) < 1e30 and isinstance(length, int) and length >= shortest
