"""The rollout buffer: each client's recent steps, in a pool of fixed-length segments, until they make a batch.

A step is written in three parts, as they become known:

1. `record_actions` writes the observation, the action, its log-probability and the value.
2. `record_outcomes` adds the reward, and whether the episode ended.
3. The value to bootstrap from comes with the next `record_actions` or, if the episode ended, with the outcome.

Only a step with all three is valid. Every method takes an array of distinct clients, and does no Python work for
each row. One thread uses a buffer.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.config.schema import MAX_CLIENTS
from simmaster.segments import ActionColumns, OutcomeColumns, Segments
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.masks import MaskLayout
from simmaster.spaces.nests import map_arrays

Clients = NDArray[np.int64]

_NONE = -1
_ACTION, _OUTCOME, _VALUE = range(3)  # The part of its current step that a client awaits.
_SCALAR_BYTES = 32  # A step's reward, values, flags and version.


def step_bytes(spaces: Spaces) -> int:
    return sum(Layout(space, "").row_bytes for space in spaces) + MaskLayout(spaces).width + _SCALAR_BYTES


class RolloutBuffer:
    """Holds one open segment for each client, and closed segments until they are taken.

    The pool starts with room for `segments` and doubles if more clients join. The caller bounds it,
    by taking the closed segments or by pausing acting.
    """

    def __init__(self, segment_steps: int, segments: int, info_keys: Iterable[str] = ()) -> None:
        self.closed_rows = 0
        """The number of steps in the segments that wait to be taken."""
        self._steps, self._info_keys = segment_steps, list(info_keys)
        # The fields of `StepColumns`, as [segment × time, ...]. Each is allocated when its first rows show its type.
        self._columns: dict[str, Any] = {"action_mask": None, "info": {}}
        self._first_state: NDArray[np.float32] | None = None
        self._valid_rows = np.zeros(segments, np.int64)
        self._free = list(range(segments))
        self._closed: list[int] = []
        # By client: its open segment, the part of a step that it awaits, and its recurrent state before that step.
        self._open = np.full(MAX_CLIENTS, _NONE, np.int64)
        self._awaits = np.full(MAX_CLIENTS, _ACTION, np.int8)
        self._last_state = np.zeros((MAX_CLIENTS, 0), np.float32)

    @property
    def capacity(self) -> int:
        """The number of segments in the pool, free or not."""
        return len(self._valid_rows)

    @property
    def unseen_info_keys(self) -> list[str]:
        """The keys in `env.info_keys` that no step's info has had so far."""
        return [key for key in self._info_keys if key not in self._columns["info"]]

    def record_actions(
        self, clients: Clients, columns: ActionColumns[NDArray[Any], Arrays], state: NDArray[np.float32]
    ) -> None:
        """Begin a step for each client. `state` is its recurrent state before the step."""
        self.bootstrap(clients, columns.value)
        if (opening := self._open[clients] == _NONE).any():
            self._open_segments(clients[opening], state[opening])
        given = vars(columns)
        if columns.action_mask is not None and self._columns["action_mask"] is None:
            self._columns["action_mask"] = ~self._column_like(columns.action_mask)  # Earlier steps allowed everything.
        if columns.action_mask is None and self._columns["action_mask"] is not None:
            given = given | {"action_mask": True}
        self._write(self._columns, self._rows(clients), given)
        self._awaits[clients] = _OUTCOME
        if state.size:
            self._last_state[clients] = state

    def record_outcomes(self, clients: Clients, columns: OutcomeColumns[NDArray[Any]]) -> None:
        """Add the reward and done flags to each client's current step. `next_value` is used only on truncation."""
        info = {key: columns.info[key] for key in self._info_keys if key in columns.info}
        missing = dict.fromkeys(self._columns["info"], 0)
        self._write(self._columns, self._rows(clients), vars(columns) | {"info": missing | info})
        self._awaits[clients] = _VALUE
        if (ended := columns.terminated | columns.truncated).any():
            self.bootstrap(clients[ended], np.where(columns.terminated, 0, columns.next_value)[ended])

    def bootstrap(self, clients: Clients, value: NDArray[np.float32]) -> None:
        """Store `value` as the `next_value` of each client's last step that still lacks it, completing the step."""
        if not (waiting := self._awaits[clients] == _VALUE).all():
            clients, value = clients[waiting], value[waiting]
        if not len(clients):
            return
        segments = self._open[clients]
        lengths = self._valid_rows[segments]
        self._columns["next_value"][segments * self._steps + lengths] = value
        self._awaits[clients] = _ACTION
        self._valid_rows[segments] = lengths = lengths + 1
        if (full := lengths == self._steps).any():
            self.close(clients[full])

    def close(self, clients: Clients) -> None:
        """Close these clients' segments. A step that is not complete is dropped."""
        segments = self._open[clients]
        segments = segments[segments != _NONE]
        rows = self._valid_rows[segments]
        self._closed += segments[rows > 0].tolist()
        self._free += segments[rows == 0].tolist()
        self.closed_rows += int(rows.sum())
        self._open[clients] = _NONE
        self._awaits[clients] = _ACTION

    def close_all(self) -> None:
        """Close every segment. A step still awaiting its reward, as in turn-based games, moves to a new segment."""
        waiting = np.flatnonzero(self._awaits == _OUTCOME)
        rows = self._rows(waiting)
        self.close(np.flatnonzero(self._open != _NONE))
        if len(waiting):
            self._open_segments(waiting, self._last_state[waiting])
            self._write(self._columns, self._rows(waiting), map_arrays(lambda column: column[rows], self._columns))
            self._awaits[waiting] = _OUTCOME

    def take(self, rows: int) -> Segments:
        """Remove and return the oldest closed segments, just enough of them to hold at least `rows` steps."""
        assert 0 < rows <= self.closed_rows
        assert self._first_state is not None
        count = int(np.searchsorted(np.cumsum(self._valid_rows[self._closed]), rows)) + 1
        segments, self._closed = np.array(self._closed[:count]), self._closed[count:]
        lengths = self._valid_rows[segments]
        time = np.arange(self._steps)[:, None]
        # Padding repeats a segment's last valid row, so that stale data never shows.
        index = segments * self._steps + np.minimum(time, lengths - 1)
        columns = map_arrays(lambda column: column[index], self._columns)
        columns["info"] = {key: np.zeros(index.shape, np.float32) for key in self._info_keys} | columns["info"]
        self.closed_rows -= int(lengths.sum())
        self._valid_rows[segments] = 0
        self._free += segments.tolist()
        return Segments(**columns, valid=time < lengths, state=self._first_state[segments])

    def _rows(self, clients: Clients) -> NDArray[np.int64]:
        """Return the index of each client's current step in the storage arrays."""
        segments = self._open[clients]
        return segments * self._steps + self._valid_rows[segments]

    def _write(self, columns: dict[str, Any], rows: NDArray[np.int64], given: Mapping[str, Any]) -> None:
        for name, values in given.items():
            if isinstance(values, dict):
                self._write(columns.setdefault(name, {}), rows, values)
            elif values is not None:
                if name not in columns:
                    columns[name] = self._column_like(values)
                columns[name][rows] = values

    def _column_like(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.zeros((self.capacity * self._steps, *array.shape[1:]), array.dtype)

    def _open_segments(self, clients: Clients, state: NDArray[np.float32]) -> None:
        if self._first_state is None:
            self._first_state = np.zeros((self.capacity, state.shape[1]), np.float32)
            self._last_state = np.zeros((MAX_CLIENTS, state.shape[1]), np.float32)  # Unused rows take no RAM.
        while len(self._free) < len(clients):
            self._free += range(self.capacity, 2 * self.capacity)
            self._valid_rows, self._first_state = _doubled(self._valid_rows), _doubled(self._first_state)
            self._columns = map_arrays(_doubled, self._columns)
        self._free, segments = self._free[: -len(clients)], self._free[-len(clients) :]
        self._open[clients] = segments
        self._first_state[segments] = state


def _doubled(array: NDArray[Any]) -> NDArray[Any]:
    larger = np.zeros((2 * len(array), *array.shape[1:]), array.dtype)  # Its new half takes no RAM until it is used.
    larger[: len(array)] = array
    return larger
