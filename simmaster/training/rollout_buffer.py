"""The rollout buffer: each client's recent steps, in a pool of fixed-length segments, until they make a batch.

A step is written in three parts, as they become known:

1. `record_actions` writes the observation, the action, its log-probability and the value.
2. `record_outcomes` adds the reward, and whether the episode ended.
3. The value to bootstrap from comes with the next `record_actions` or, if the episode ended, with the outcome.
   `take` picks whichever applies, so recording a step needs no branch for an ending.

Only a step with all three is valid. Every method takes an array of distinct clients, and does no Python work for
each row. One thread uses a buffer.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.config.schema import MAX_CLIENTS
from simmaster.live import Live
from simmaster.segments import ActionColumns, OutcomeColumns, Segments
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays, Layout, any_true
from simmaster.spaces.masks import MaskLayout
from simmaster.spaces.nests import map_arrays

Clients = NDArray[np.int64]

_NONE = -1
_NOTHING, _OUTCOME, _VALUE = range(3)  # The part of its latest step that a client awaits.
_SCALAR_BYTES = 32  # A step's reward, values, flags and version.


def step_bytes(spaces: Spaces, with_next_observation: bool = False) -> int:
    stored = [*spaces, spaces.observation] if with_next_observation else spaces
    return sum(Layout(space, "").row_bytes for space in stored) + MaskLayout(spaces).width + _SCALAR_BYTES


class RolloutBuffer(Live):
    """Holds one open segment for each client, and closed segments until they are taken.

    The pool starts with room for `segments` and doubles if more clients join. The caller bounds it,
    by taking the closed segments or by pausing acting.
    """

    _live = ("closed_rows", "_first_state", "_is_last", "_following", "_lengths", "_free", "_closed", "_row")
    _live_by_client = ("_awaits", "_last_state")

    def __init__(self, segment_steps: int, segments: int, info_keys: Iterable[str] = ()) -> None:
        self.closed_rows = 0
        """The number of steps in the segments that wait to be taken."""
        self._steps, self._info_keys = segment_steps, list(info_keys)
        # The fields of `StepColumns`, as [segment × time, ...]. Each is allocated when its first rows show its type.
        self._columns: dict[str, Any] = {"action_mask": None, "info": {}}
        self._first_state: NDArray[np.float32] | None = None
        # By row: whether it ends its segment, and the value of the observation that followed it. A client with no
        # open segment is at row -1, which counts as an end, and has a spare element for its value.
        self._is_last = np.tile(np.arange(segment_steps) == segment_steps - 1, segments)
        self._following = np.zeros(segments * segment_steps + 1, np.float32)
        self._lengths = np.zeros(segments, np.int64)  # The valid steps in each closed segment.
        self._free = list(range(segments))
        self._closed: list[int] = []
        # By client: its latest step's row, the part of that step that it awaits, and its recurrent state before it.
        self._row = np.full(MAX_CLIENTS, _NONE, np.int64)
        self._awaits = np.full(MAX_CLIENTS, _NOTHING, np.int8)
        self._last_state = np.zeros((MAX_CLIENTS, 0), np.float32)

    @property
    def capacity(self) -> int:
        """The number of segments in the pool, free or not."""
        return len(self._lengths)

    @property
    def unseen_info_keys(self) -> list[str]:
        """The keys in `env.info_keys` that no step's info has had so far."""
        return [key for key in self._info_keys if key not in self._columns["info"]]

    def record_actions(
        self, clients: Clients, columns: ActionColumns[NDArray[Any], Arrays], state: NDArray[np.float32]
    ) -> None:
        """Begin a step for each client. `state` is its recurrent state before the step."""
        previous = self._row[clients]
        self._following[previous] = columns.value
        rows = previous + 1
        if any_true(opening := self._is_last[previous]):  # These clients have filled their segments, or have none.
            self.bootstrap(clients[opening], columns.value[opening])
            rows[opening] = self._open_segments(state[opening])
        given = vars(columns)
        if columns.action_mask is not None and self._columns["action_mask"] is None:
            self._columns["action_mask"] = ~self._column_like(columns.action_mask)  # Earlier steps allowed everything.
        if columns.action_mask is None and self._columns["action_mask"] is not None:
            given = given | {"action_mask": True}
        self._write(self._columns, rows, given)
        self._row[clients], self._awaits[clients] = rows, _OUTCOME
        if state.size:
            self._last_state[clients] = state

    def record_outcomes(self, clients: Clients, columns: OutcomeColumns[NDArray[Any]]) -> None:
        """Add the reward and done flags to each client's current step. `next_value` is used only on truncation."""
        rows, missing = self._row[clients], dict.fromkeys(self._columns["info"], 0)
        info = {key: columns.info[key] for key in self._info_keys if key in columns.info}
        self._write(self._columns, rows, vars(columns) | {"info": missing | info})
        self._awaits[clients] = _VALUE
        if any_true(full := self._is_last[rows]):
            self.close(clients[full & (columns.terminated | columns.truncated)])

    def bootstrap(self, clients: Clients, value: NDArray[np.float32]) -> None:
        """Complete each client's last step, whose outcome has come, with the `value` of what the client sees now."""
        rows = self._row[clients]
        self._following[rows], self._awaits[clients] = value, _NOTHING
        self.close(clients[self._is_last[rows]])

    def close(self, clients: Clients) -> None:
        """Close these clients' segments. A step that is not complete is dropped."""
        if not len(clients := clients[self._row[clients] != _NONE]):
            return
        rows, awaits = self._row[clients], self._awaits[clients]
        is_complete = awaits == _NOTHING
        if any_true(lacks_value := awaits == _VALUE):  # An episode's last step needs none.
            is_complete |= lacks_value & (self._columns["terminated"][rows] | self._columns["truncated"][rows])
        segments, times = np.divmod(rows, self._steps)
        self._lengths[segments] = lengths = times + is_complete
        self._closed += segments[lengths > 0].tolist()
        self._free += segments[lengths == 0].tolist()
        self.closed_rows += int(lengths.sum())
        self._row[clients], self._awaits[clients] = _NONE, _NOTHING

    def close_all(self) -> None:
        """Close every segment. A step still awaiting its reward, as in turn-based games, moves to a new segment."""
        waiting = np.flatnonzero(self._awaits == _OUTCOME)
        rows = self._row[waiting]
        self.close(np.flatnonzero(self._row != _NONE))
        if len(waiting):
            moved = self._open_segments(self._last_state[waiting])
            self._write(self._columns, moved, map_arrays(lambda column: column[rows], self._columns))
            self._row[waiting], self._awaits[waiting] = moved, _OUTCOME

    def take(self, rows: int) -> Segments:
        """Remove and return the oldest closed segments, just enough of them to hold at least `rows` steps."""
        assert 0 < rows <= self.closed_rows
        assert self._first_state is not None
        count = int(np.searchsorted(np.cumsum(self._lengths[self._closed]), rows)) + 1
        segments, self._closed = np.array(self._closed[:count]), self._closed[count:]
        lengths = self._lengths[segments]
        time = np.arange(self._steps)[:, None]
        # Padding repeats a segment's last valid row, so that stale data never shows.
        index = segments * self._steps + np.minimum(time, lengths - 1)
        columns = map_arrays(lambda column: column.take(index, axis=0), self._columns)
        next_value = np.where(columns["truncated"], columns["next_value"], self._following[index])
        columns["next_value"] = np.where(columns["terminated"], 0, next_value)
        columns["info"] = {key: np.zeros(index.shape, np.float32) for key in self._info_keys} | columns["info"]
        self.closed_rows -= int(lengths.sum())
        self._free += segments.tolist()
        return Segments(**columns, valid=time < lengths, state=self._first_state[segments])

    def live_state(self) -> dict[str, Any]:
        rows = self._rows_in_use()
        return super().live_state() | {"columns": map_arrays(lambda column: column[rows], self._columns)}

    def load_live_state(self, state: Mapping[str, Any]) -> None:
        super().load_live_state(state)
        self._write(self._columns, self._rows_in_use(), state["columns"])

    def _rows_in_use(self) -> NDArray[np.int64]:
        segments = np.setdiff1d(np.arange(self.capacity), self._free)
        return np.ravel(self._steps * segments[:, None] + np.arange(self._steps))

    def _write(self, columns: dict[str, Any], rows: NDArray[np.int64], given: Mapping[str, Any]) -> None:
        for name, values in given.items():
            if type(column := columns.get(name)) is np.ndarray:
                column[rows] = values
            elif isinstance(values, dict):
                self._write(columns.setdefault(name, {}), rows, values)
            elif values is not None:
                columns[name] = self._column_like(values)
                columns[name][rows] = values

    def _column_like(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.zeros((self.capacity * self._steps, *array.shape[1:]), array.dtype)

    def _open_segments(self, state: NDArray[np.float32]) -> NDArray[np.int64]:
        """Open a segment for each row of recurrent `state`, and return the rows of their first steps."""
        if self._first_state is None:
            self._first_state = np.zeros((self.capacity, state.shape[1]), np.float32)
            self._last_state = np.zeros((MAX_CLIENTS, state.shape[1]), np.float32)  # Unused rows take no RAM.
        while len(self._free) < len(state):
            self._free += range(self.capacity, 2 * self.capacity)
            self._lengths, self._first_state = _doubled(self._lengths), _doubled(self._first_state)
            self._is_last, self._following = np.tile(self._is_last, 2), _doubled(self._following)
            self._columns = map_arrays(_doubled, self._columns)
        self._free, segments = self._free[: -len(state)], self._free[-len(state) :]
        self._first_state[segments] = state
        return self._steps * np.array(segments, np.int64)


def _doubled(array: NDArray[Any]) -> NDArray[Any]:
    larger = np.zeros((2 * len(array), *array.shape[1:]), array.dtype)  # Its new half takes no RAM until it is used.
    larger[: len(array)] = array
    return larger
