"""A simulator whose environments have one agent each, so that every report has a row for every client."""

from collections.abc import Sequence
from typing import Any

from simmaster.errors import brief
from simmaster.master.batch import Batch, Episode
from simmaster.master.batched_peer import BatchedPeer, Group, is_episode
from simmaster.master.rows import RowReader
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.infos import InfoColumns, numbers_in
from simmaster.wire.layout import Arrays, Layout
from simmaster.wire.spaces import Spaces


class StatesPeer(BatchedPeer):
    """It sends `States`."""

    def __init__(
        self, name: bytes, incarnation: int, groups: Sequence[Group], spaces: Spaces, infos: InfoColumns
    ) -> None:
        super().__init__(name, incarnation, groups)
        self._reader, self._actions = RowReader(spaces, infos), Layout(spaces.action, "action")
        self._chosen = [self._actions.zeros(len(group.clients)) for group in groups]

    def _read(self, report: messages.Report) -> list[Batch]:
        if not isinstance(report, messages.States):
            raise WireError("a simulator whose hello has no roles must send states")
        group = self._groups[report.group]
        batch = self._reader.read(report, group.clients, group.serials, group.between)
        batch.episodes = tuple(_episode(group, record) for record in report.episodes)
        if not batch.needs_action.any():
            raise WireError("every client has ended an episode, so they must begin their next ones in the same states")
        group.owed[:], group.between = batch.needs_action, ~batch.needs_action
        return [batch]

    def _room_for(self, group: int, rows: Any) -> tuple[Layout, Arrays, Any]:
        return self._actions, self._chosen[group], rows

    def _gathered(self, group: int) -> Arrays:
        self._actions.check(self._chosen[group], len(self._groups[group].clients))
        return self._chosen[group]


def _episode(group: Group, record: Any) -> Episode:
    match record:
        case [int(row), score, length, *info] if len(info) < 2:
            if 0 <= row < len(group.clients) and is_episode(score, length, 1):
                return Episode(int(group.clients[int(row)]), float(score), length, numbers_in(info[0]) if info else {})
    raise WireError(f"{brief(record)} is not an episode's [row, return, length]")
