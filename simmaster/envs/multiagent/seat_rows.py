"""`SeatRows`: writing the turns of one role's agents as the rows of a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simmaster.envs.group import mask_of, select_rows
from simmaster.envs.multiagent.pettingzoo import Turn
from simmaster.errors import SimmasterError
from simmaster.spaces.description import Spaces
from simmaster.spaces.infos import InfoColumns
from simmaster.spaces.layout import Arrays, Layout, RowError
from simmaster.spaces.masks import MASK_KEY, MaskLayout
from simmaster.wire.messages import ENDED, FIRST, NO_MASK, TERMINATED, TRUNCATED, Seats, asking


class SeatRows:
    """Collects one step's batch for one role. A seat (agent slot) has one row at most, even if its agent changes."""

    def __init__(self, spaces: Spaces, infos: InfoColumns) -> None:
        self.actions = Layout(spaces.action, "action")
        self._layout, self._masks, self._infos = Layout(spaces.observation, "observation"), MaskLayout(spaces), infos
        self._observation, self._final = self._layout.blanks(1), self._layout.blanks(1)
        self.clear()

    def clear(self) -> None:
        self.agents: list[Any] = []  # The latest in each row.
        self.seats: dict[tuple[int, int], int] = {}  # The row of each (environment's place, seat).
        self._games: list[int] = []
        self._rewards: list[float] = []
        self._flags: list[int] = []
        self._given_masks: dict[int, Any] = {}
        self._info: dict[int, Arrays] = {}

    def write(self, seat: tuple[int, int], game: int, turn: Turn, reward: float | None) -> None:
        """Write an agent's turn into the row for `seat`, (environment, slot). `reward` is None on its first turn."""
        row = self._row_for(seat)
        self.agents[row], self._games[row] = turn.agent, game
        if reward is not None:
            self._rewards[row] = reward
            if self._infos.keys:
                self._infos.write(self._info.setdefault(row, {}), 0, 1, turn.info)
        if turn.terminated or turn.truncated:
            self._write_ending(row, turn)
            return
        if reward is None:
            self._flags[row] |= FIRST
        self._layout.write(self._observation, row, turn.observation)
        if isinstance(turn.info, Mapping) and (mask := turn.info.get(MASK_KEY)) is not None:
            self._given_masks[row] = self._masks.to_row(mask, row)

    def drop(self, place: int) -> None:
        """Remove the rows of one environment."""
        kept = {seat: row for seat, row in self.seats.items() if seat[0] != place}
        moved = {old: new for new, old in enumerate(kept.values())}
        for old, new in moved.items():
            if old != new:
                for array in (*self._observation.values(), *self._final.values()):
                    array[new] = array[old]
        columns: list[list[Any]] = [self.agents, self._games, self._rewards, self._flags]
        for column in columns:
            column[:] = [column[old] for old in moved]
        self.seats = {seat: moved[old] for seat, old in kept.items()}
        self._given_masks = {moved[old]: mask for old, mask in self._given_masks.items() if old in moved}
        self._info = {moved[old]: info for old, info in self._info.items() if old in moved}

    def build(self) -> Seats:
        """Check the turns written so far, and return them as a batch. The next step reuses its arrays."""
        size, flags = len(self.agents), np.array(self._flags, np.uint8)
        environment, seat = np.array(list(self.seats), np.int64).T
        observation = {path: array[:size] for path, array in self._observation.items()}
        reward, game = np.array(self._rewards, np.float32), np.array(self._games, np.int64)
        rows = Seats(observation, reward, flags, {}, NO_MASK, environment=environment, seat=seat, game=game)
        self._layout.check(observation, size)
        if self._given_masks:
            rows.action_mask = np.ones((size, self._masks.width), bool)
            rows.action_mask[list(self._given_masks)] = list(self._given_masks.values())
        self._masks.check(mask_of(rows), observation, asking(flags))
        if (ended := (flags & ENDED).nonzero()[0]).size:
            rows.final_observation = {path: array[ended] for path, array in self._final.items()}
            try:
                self._layout.check(rows.final_observation, ended.size)
            except RowError as error:
                raise RowError(int(ended[error.row]), str(error)) from None
        for row, entries in self._info.items():
            for key, value in entries.items():
                if key not in rows.info:
                    rows.info[key] = np.zeros((size, *value.shape[1:]), np.float32)
                rows.info[key][row] = value[0]
        return rows

    def _write_ending(self, row: int, turn: Turn) -> None:
        self._flags[row] = (TERMINATED if turn.terminated else 0) | (TRUNCATED if turn.truncated else 0)
        if turn.observation is not None:
            self._layout.write(self._final, row, turn.observation)
        elif turn.terminated:  # Nothing is computed from a terminal observation.
            self._layout.clear(self._final, row)
        else:
            raise SimmasterError("it was truncated, so its return needs its last observation, but it has none.")
        self._layout.clear(self._observation, row)

    def _row_for(self, seat: tuple[int, int]) -> int:
        if (row := self.seats.setdefault(seat, len(self.seats))) == len(self.agents):
            for column in (self.agents, self._games, self._rewards, self._flags):
                column.append(0)
            for arrays in (self._observation, self._final):
                if row == len(next(iter(arrays.values()))):
                    arrays.update({path: np.concatenate([array, array]) for path, array in arrays.items()})
        return row


def rows_that_ask(rows: Seats) -> Seats:
    return select_rows(rows, asking(rows.flags))
