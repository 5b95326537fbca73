"""Building one role's `Seats` rows for a step, as its agents' turns come in."""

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
from simmaster.wire.messages import ENDED, FIRST, TERMINATED, TRUNCATED, Seats, asking


class SeatRows:
    """Collects one role's rows. A seat has one row at most, even if its agent is replaced within the step."""

    def __init__(self, spaces: Spaces, infos: InfoColumns) -> None:
        self.actions = Layout(spaces.action, "action")
        self._layout, self._masks, self._infos = Layout(spaces.observation, "observation"), MaskLayout(spaces), infos
        self._blank = self._layout.blanks(1)
        self._observation, self._final = self._layout.blanks(1), self._layout.blanks(1)
        self.clear()

    def clear(self) -> None:
        """Drop the rows, to begin the next step's."""
        self.agents: list[Any] = []
        """The latest agent in each row."""
        self.seats: dict[tuple[int, int], int] = {}
        """The row of each (environment's place, seat)."""
        self._games: list[int] = []
        self._rewards: list[float] = []
        self._flags: list[int] = []
        self._given_masks: dict[int, Any] = {}
        self._info: dict[int, Arrays] = {}

    def write(self, seat: tuple[int, int], game: int, turn: Turn, reward: float | None) -> None:
        """Write an agent's turn into its seat's row. `reward` is its last action's, or None before its first."""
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

    def build(self) -> Seats:
        """Check and return the rows. The next step reuses their observations' arrays."""
        size, flags = len(self.agents), np.array(self._flags, np.uint8)
        environment, seat = np.array(list(self.seats), np.int64).T
        observation = {path: array[:size] for path, array in self._observation.items()}
        reward, game = np.array(self._rewards, np.float32), np.array(self._games, np.int64)
        rows = Seats(observation, reward, flags, environment=environment, seat=seat, game=game)
        self._layout.check(observation, size)
        if self._given_masks:
            rows.action_mask = np.ones((size, self._masks.width), bool)
            rows.action_mask[list(self._given_masks)] = list(self._given_masks.values())
        self._masks.check(mask_of(rows), observation, asking(flags))
        if (ended := np.flatnonzero(flags & ENDED)).size:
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
        self._flags[row] = TERMINATED * turn.terminated | TRUNCATED * turn.truncated
        if turn.observation is not None:
            self._layout.write(self._final, row, turn.observation)
        elif not turn.terminated:
            raise SimmasterError("it was truncated, so its return needs its last observation, but it has none.")
        for path, blank in self._blank.items():
            self._observation[path][row] = blank[0]
            if turn.observation is None:  # It terminated, so nothing is bootstrapped.
                self._final[path][row] = blank[0]

    def _row_for(self, seat: tuple[int, int]) -> int:
        if (row := self.seats.setdefault(seat, len(self.seats))) == len(self.agents):
            for column in (self.agents, self._games, self._rewards, self._flags):
                column.append(0)
            for arrays in (self._observation, self._final):
                if row == len(next(iter(arrays.values()))):
                    arrays.update({path: np.concatenate([array, array]) for path, array in arrays.items()})
        return row


def rows_that_ask(rows: Seats) -> Seats:
    """Return the rows whose agents wait for an action."""
    return select_rows(rows, asking(rows.flags))
