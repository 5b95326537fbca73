"""`GamesConnection`: the master's state for one multi-agent simulator, whose agents need not all act at each step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.master.batch import Batch, Episode, environments_of
from simmaster.master.connection import BatchedConnection, GroupState, Numbers, RowReader, is_valid_episode
from simmaster.spaces.description import Spaces
from simmaster.spaces.infos import InfoColumns, numbers_in
from simmaster.spaces.layout import Arrays, Layout
from simmaster.wire import messages
from simmaster.wire.codec import WireError

RegisterSeats = Callable[[int, list[tuple[int, int]]], tuple[Numbers, Numbers]]
"""Returns numbers and serials for a group's new seats, each an (environment's place, seat), or raises `WireError`."""

_LONGEST_AGENT = 200
_UNUSED = -1


class _Seating:
    """Maps a group's seats (agent slots) to rows. Environment i's first seat is row i; later seats are appended."""

    def __init__(self, environments: int) -> None:
        self.environments = environments
        self.rows = {(place, 0): place for place in range(environments)}
        self.roles = np.full(environments, _UNUSED)
        self.places = np.zeros(environments, np.int64)
        """Where each row's action goes, among those `chosen` for its role."""
        self.chosen: dict[str, Arrays] = {}


class GamesConnection(BatchedConnection):
    """A multi-agent simulator, which sends `Games`. Each seat (an agent's slot) becomes a client when first used."""

    def __init__(
        self,
        name: bytes,
        incarnation: int,
        groups: Sequence[GroupState],
        roles: Mapping[str, Spaces],
        infos: InfoColumns,
        register: RegisterSeats,
    ) -> None:
        super().__init__(name, incarnation, groups)
        self._roles, self._register = list(roles), register
        self._readers = {role: RowReader(spaces, infos) for role, spaces in roles.items()}
        self._actions = {role: Layout(spaces.action, "action") for role, spaces in roles.items()}
        self._seatings = [_Seating(len(group.clients)) for group in groups]

    def _read(self, report: messages.Report) -> list[Batch]:
        if not isinstance(report, messages.Games):
            raise WireError("a simulator whose hello has roles must send games")
        if unknown := report.roles.keys() - self._readers.keys():
            raise WireError(f"its hello has no role {brief(unknown.pop())}")
        group, seating = self.groups[report.group], self._seatings[report.group]
        given = report.roles
        parts = {role: messages.build(messages.Seats, given[role]) for role in self._roles if role in given}
        new: dict[tuple[int, int], int] = {}
        rows = {role: _find_rows(seating, part, new) for role, part in parts.items()}
        if len(set().union(*(each.tolist() for each in rows.values()))) < sum(map(len, rows.values())):
            raise WireError("a seat has two rows")
        roles, between = _extended(seating.roles, len(new), _UNUSED), _extended(group.between, len(new), True)
        batches, asked = {}, np.zeros(seating.environments, bool)
        for role, part in parts.items():
            if set(roles[rows[role]].tolist()) - {_UNUSED, self._roles.index(role)}:
                raise WireError(f"a seat has changed its role to {brief(role)}")
            known = None if self.tape_keeper else between[rows[role]]
            batch = batches[role] = self._readers[role].read(part, rows[role], rows[role], known)
            batch.policy, batch.environment, batch.game = role, group.clients[part.environment], part.game
            asked[part.environment[batch.needs_action]] = True
        if not asked.all():
            raise WireError("every environment must have an agent that waits for an action")
        for record in report.episodes:
            episode = self._episode(group.clients[: seating.environments], record)
            next(batch for batch in batches.values() if episode.client in environments_of(batch)).episodes += (episode,)
        if new:
            self._add_seats(report.group, new)
        self._record_rows(report.group, batches, rows)
        return list(batches.values())

    def _action_slots(self, group: int, rows: Any) -> tuple[Layout, Arrays, Any]:
        seating = self._seatings[group]
        role = self._roles[seating.roles[rows].flat[0]]
        return self._actions[role], seating.chosen[role], seating.places[rows]

    def _checked_actions(self, group: int) -> dict[str, Arrays]:
        for role, arrays in (chosen := self._seatings[group].chosen).items():
            self._actions[role].check(arrays, len(next(iter(arrays.values()))))
        return chosen

    def _add_seats(self, index: int, new: dict[tuple[int, int], int]) -> None:
        group, seating = self.groups[index], self._seatings[index]
        clients, serials = self._register(index, list(new))
        self.clients = np.append(self.clients, clients)
        group.clients, group.serials = np.append(group.clients, clients), np.append(group.serials, serials)
        group.owed, group.between = _extended(group.owed, len(new), False), _extended(group.between, len(new), True)
        seating.rows |= new
        seating.roles = _extended(seating.roles, len(new), _UNUSED)
        seating.places = np.zeros_like(seating.roles)

    def _record_rows(self, index: int, batches: Mapping[str, Batch], rows: Mapping[str, Numbers]) -> None:
        group, seating = self.groups[index], self._seatings[index]
        seating.chosen = {}
        for role, batch in batches.items():
            ours, asking = rows[role], rows[role][batch.needs_action]
            batch.client, batch._serial = group.clients[ours], group.serials[ours]
            group.owed[ours], group.between[ours] = batch.needs_action, ~batch.needs_action
            seating.roles[ours], seating.places[asking] = self._roles.index(role), np.arange(len(asking))
            if len(asking):
                seating.chosen[role] = self._actions[role].zeros(len(asking))

    def _episode(self, firsts: Numbers, record: Any) -> Episode:
        match record:
            case [int(place), str(role), str(agent), score, length, info] if role in self._readers:
                if 0 <= place < len(firsts) and is_valid_episode(score, length, 0):
                    client = int(firsts[int(place)])
                    return Episode(client, float(score), length, numbers_in(info), agent[:_LONGEST_AGENT], role)
        raise WireError(f"{brief(record)} is not an episode's [environment, role, agent, return, length, info]")


def _extended(array: NDArray[Any], more: int, filler: object) -> NDArray[Any]:
    return np.append(array, np.full(more, filler, array.dtype)) if more else array


def _find_rows(seating: _Seating, part: messages.Seats, new: dict[tuple[int, int], int]) -> Numbers:
    """Return the group's row for each agent slot in `part`. Unseen slots get the next rows, and are added to `new`."""
    size = part.seat.size
    if not size or any(c.shape != (size,) or c.dtype != np.int64 for c in (part.environment, part.seat, part.game)):
        raise WireError("a role's environment, seat and game must each be one int64 number for each of its rows")
    if min(part.environment.min(), part.seat.min()) < 0 or part.environment.max() >= seating.environments:
        raise WireError("a row has no such environment or seat")
    rows, seats = seating.rows, zip(part.environment.tolist(), part.seat.tolist(), strict=True)
    return np.array([rows[seat] if seat in rows else new.setdefault(seat, len(rows) + len(new)) for seat in seats])
