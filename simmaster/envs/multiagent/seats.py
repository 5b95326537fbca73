"""One role's rows for a `Games` message, written as its agents' turns come."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simmaster.envs.multiagent.pettingzoo import Turn
from simmaster.errors import SimmasterError
from simmaster.spaces.description import Spaces
from simmaster.spaces.infos import InfoColumns
from simmaster.spaces.layout import Arrays, Layout, RowError
from simmaster.spaces.masks import MASK_KEY, MaskLayout
from simmaster.spaces.nests import map_arrays
from simmaster.wire.messages import ENDED, FIRST, TERMINATED, TRUNCATED, asking


class SeatRows:
    """A seat has one row at most, even if one agent leaves it and another takes it in the same step."""

    def __init__(self, spaces: Spaces, infos: InfoColumns) -> None:
        self.actions = Layout(spaces.action, "action")
        self._layout, self._masks, self._infos = Layout(spaces.observation, "observation"), MaskLayout(spaces), infos
        self._blank = self._layout.blanks(1)
        self._observation, self._final = self._layout.blanks(1), self._layout.blanks(1)
        self.clear()

    def clear(self) -> None:
        """Begin another message."""
        self.agents: list[Any] = []
        """Each row's latest."""
        self.seats: dict[tuple[int, int], int] = {}
        """Each (environment's place, seat), and its row."""
        self._games: list[int] = []
        self._rewards: list[float] = []
        self._flags: list[int] = []
        self._given_masks: dict[int, Any] = {}
        self._info: dict[int, Arrays] = {}

    def write(self, seat: tuple[int, int], game: int, turn: Turn, reward: float | None) -> None:
        """`reward` is that of the agent's last action, or None if it has taken none."""
        row = self._row_for(seat)
        self.agents[row], self._games[row] = turn.agent, game
        if reward is not None:
            self._rewards[row] = reward
            if self._infos.keys:
                self._infos.write(self._info.setdefault(row, {}), 0, 1, turn.info)
        if turn.terminated or turn.truncated:
            self._end(row, turn)
            return
        self._flags[row] |= FIRST * (reward is None)
        self._layout.write(self._observation, row, turn.observation)
        if isinstance(turn.info, Mapping) and (mask := turn.info.get(MASK_KEY)) is not None:
            self._given_masks[row] = self._masks.to_row(mask, row)

    def fields(self) -> dict[str, Any]:
        """Those of `Seats`, checked. Its arrays are reused."""
        size, flags = len(self.agents), np.array(self._flags, np.uint8)
        environment, seat = np.array(list(self.seats), np.int64).T
        fields: dict[str, Any] = {
            "environment": environment,
            "seat": seat,
            "game": np.array(self._games, np.int64),
            "observation": {path: array[:size] for path, array in self._observation.items()},
            "reward": np.array(self._rewards, np.float32),
            "flags": flags,
        }
        self._layout.check(fields["observation"], size)
        if self._given_masks:
            fields["action_mask"] = np.ones((size, self._masks.width), bool)
            fields["action_mask"][list(self._given_masks)] = list(self._given_masks.values())
        self._masks.check(fields.get("action_mask"), fields["observation"], asking(flags))
        if (ended := np.flatnonzero(flags & ENDED)).size:
            fields["final_observation"] = {path: array[ended] for path, array in self._final.items()}
            try:
                self._layout.check(fields["final_observation"], ended.size)
            except RowError as error:
                raise RowError(int(ended[error.row]), str(error)) from None
        for row, entries in self._info.items():
            for key, value in entries.items():
                if key not in (columns := fields.setdefault("info", {})):
                    columns[key] = np.zeros((size, *value.shape[1:]), np.float32)
                columns[key][row] = value[0]
        return fields

    def _end(self, row: int, turn: Turn) -> None:
        self._flags[row] = TERMINATED * turn.terminated | TRUNCATED * turn.truncated
        if turn.observation is not None:
            self._layout.write(self._final, row, turn.observation)
        elif not turn.terminated:
            raise SimmasterError("it was truncated, so its return needs its last observation, but it has none.")
        for path, blank in self._blank.items():
            self._observation[path][row] = blank[0]
            if turn.observation is None:  # Nothing follows a death.
                self._final[path][row] = blank[0]

    def _row_for(self, seat: tuple[int, int]) -> int:
        if (row := self.seats.setdefault(seat, len(self.seats))) == len(self.agents):
            for column in (self.agents, self._games, self._rewards, self._flags):
                column.append(0)
            for arrays in (self._observation, self._final):
                if row == len(next(iter(arrays.values()))):
                    arrays.update({path: np.concatenate([array, array]) for path, array in arrays.items()})
        return row


def rows_that_ask(fields: Mapping[str, Any]) -> dict[str, Any]:
    """What is needed to act, for those of a role's rows that must."""
    asks = asking(fields["flags"])
    wanted = {key: fields.get(key) for key in ("environment", "seat", "observation", "action_mask", "flags")}
    return dict(map_arrays(lambda column: column[asks], wanted))
