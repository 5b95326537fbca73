"""Each client's recent steps, in a pool of fixed-length segments.

A step is written in three parts, as they become known:

1. `record_actions`: the observation, the action and what the policy thought of them;
2. `record_outcomes`: the reward, and whether the episode ended;
3. its bootstrap value, from the next `record_actions` or, if the episode ended, with the outcome.

Only a step with all three is valid. Every method takes arrays of distinct clients and does no
Python work for each row. One thread uses the memory, and it knows no clock.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.segments import Segments
from simmaster.spaces.layout import Arrays

Clients = NDArray[np.int64]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

_NONE = -1
_ACTION, _OUTCOME, _VALUE = range(3)
_SCALARS = {
    "first": np.bool_,
    "terminated": np.bool_,
    "truncated": np.bool_,
    "reward": np.float32,
    "log_prob": np.float32,
    "value": np.float32,
    "next_value": np.float32,
    "version": np.int64,
}


class RolloutBuffer:
    """Holds one open segment for each client, and closed ones until they are taken.

    The pool starts with room for `segments` and doubles if more clients join. What bounds it is
    the caller, who takes the closed segments or stops acting.
    """

    def __init__(self, segment_steps: int, segments: int, info_keys: Iterable[str] = ()) -> None:
        self.closed_rows = 0
        """Valid rows in the segments that wait to be taken."""
        self._steps = segment_steps
        # Columns are [segment × time, ...], and are allocated when their first rows show their type.
        self._scalars: Arrays = {name: np.zeros(segments * segment_steps, dtype) for name, dtype in _SCALARS.items()}
        self._observation: Arrays = {}
        self._action: Arrays = {}
        self._info_keys = list(info_keys)
        self._info: Arrays = {}
        self._mask: Flags | None = None
        self._state: Floats | None = None
        self._valid_rows = np.zeros(segments, np.int64)
        self._free = list(range(segments))
        self._closed: list[int] = []
        # By client: its open segment, what that segment's next row lacks, and the recurrent state before that row.
        self._open = np.zeros(0, np.int64)
        self._wants = np.zeros(0, np.int8)
        self._last_state = np.zeros((0, 0), np.float32)

    @property
    def capacity(self) -> int:
        """The segments in the pool, free or not."""
        return len(self._valid_rows)

    @property
    def unseen_info_keys(self) -> list[str]:
        """Those that no info has had."""
        return [key for key in self._info_keys if key not in self._info]

    def record_actions(
        self,
        clients: Clients,
        *,
        observation: Arrays,
        first: Flags,
        action_mask: Flags | None,
        state: Floats,
        action: Arrays,
        log_prob: Floats,
        value: Floats,
        version: int,
    ) -> None:
        """Begin a step for each client. `state` is its recurrent state before the step."""
        self.bootstrap(clients, value)
        if (opening := self._open[clients] == _NONE).any():
            self._open_segments(clients[opening], state[opening])
        rows = self._rows(clients)
        for pool, given in ((self._observation, observation), (self._action, action)):
            for path, array in given.items():
                if path not in pool:
                    pool[path] = self._column_like(array)
                pool[path][rows] = array
        if action_mask is not None and self._mask is None:
            self._mask = ~self._column_like(action_mask)
        if self._mask is not None:
            self._mask[rows] = True if action_mask is None else action_mask
        self._write(rows, first=first, log_prob=log_prob, value=value, version=version)
        self._wants[clients] = _OUTCOME
        if state.size:
            if len(self._last_state) < len(self._open):
                self._last_state = np.resize(self._last_state, (len(self._open), state.shape[1]))
            self._last_state[clients] = state

    def record_outcomes(
        self,
        clients: Clients,
        *,
        reward: Floats,
        terminated: Flags,
        truncated: Flags,
        final_value: Floats,
        info: Arrays | None = None,
    ) -> None:
        """Add what each client's action led to. `final_value` matters only where the episode was truncated."""
        self._write(rows := self._rows(clients), reward=reward, terminated=terminated, truncated=truncated)
        for key in self._info_keys:
            if (given := (info or {}).get(key)) is not None and key not in self._info:
                self._info[key] = self._column_like(given)
            if key in self._info:
                self._info[key][rows] = 0 if given is None else given
        self._wants[clients] = _VALUE
        if (ended := terminated | truncated).any():
            self.bootstrap(clients[ended], np.where(terminated, 0, final_value)[ended])

    def bootstrap(self, clients: Clients, value: Floats) -> None:
        """Complete each client's last step, if it waits for the value of the observation that it led to."""
        self._make_room_for(clients)
        if not (waiting := self._wants[clients] == _VALUE).all():
            clients, value = clients[waiting], value[waiting]
        self._scalars["next_value"][self._rows(clients)] = value
        self._wants[clients] = _ACTION
        segments = self._open[clients]
        self._valid_rows[segments] += 1
        if (full := self._valid_rows[segments] == self._steps).any():
            self.close(clients[full])

    def close(self, clients: Clients) -> None:
        """Close these clients' segments. A step that is not complete is dropped."""
        clients = clients[clients < len(self._open)]
        segments = self._open[clients]
        segments = segments[segments != _NONE]
        rows = self._valid_rows[segments]
        self._closed += segments[rows > 0].tolist()
        self._free += segments[rows == 0].tolist()
        self.closed_rows += int(rows.sum())
        self._open[clients] = _NONE
        self._wants[clients] = _ACTION

    def close_all(self) -> None:
        """Close every segment. A step whose outcome waits for another agent's turn begins its client's next one."""
        waiting = np.flatnonzero(self._wants == _OUTCOME)
        rows = self._rows(waiting)
        self.close(np.arange(len(self._open)))
        if len(waiting):
            self._open_segments(
                waiting, self._last_state[waiting] if self._last_state.size else np.zeros(0, np.float32)
            )
            masks = [] if self._mask is None else [self._mask]
            for column in (*self._scalars.values(), *self._observation.values(), *self._action.values(), *masks):
                column[self._rows(waiting)] = column[rows]
            self._wants[waiting] = _OUTCOME

    def take(self, rows: int) -> Segments:
        """Copy out and free the oldest closed segments, as few as hold `rows` valid rows."""
        assert 0 < rows <= self.closed_rows
        assert self._state is not None
        count = int(np.searchsorted(np.cumsum(self._valid_rows[self._closed]), rows)) + 1
        segments, self._closed = np.array(self._closed[:count]), self._closed[count:]
        lengths = self._valid_rows[segments]
        time = np.arange(self._steps)[:, None]
        # Padding repeats a segment's last valid row, so nothing of an earlier owner's ever shows.
        index = segments * self._steps + np.minimum(time, lengths - 1)
        taken = Segments(
            observation={path: pool[index] for path, pool in self._observation.items()},
            action={path: pool[index] for path, pool in self._action.items()},
            action_mask=None if self._mask is None else self._mask[index],
            info={
                key: self._info[key][index] if key in self._info else np.zeros(index.shape, np.float32)
                for key in self._info_keys
            },
            valid=time < lengths,
            state=self._state[segments],
            **{name: pool[index] for name, pool in self._scalars.items()},
        )
        self.closed_rows -= int(lengths.sum())
        self._valid_rows[segments] = 0
        self._free += segments.tolist()
        return taken

    def _rows(self, clients: Clients) -> NDArray[np.int64]:
        """Where each client's current step lies in the columns."""
        segments = self._open[clients]
        return segments * self._steps + self._valid_rows[segments]

    def _write(self, rows: NDArray[np.int64], **columns: Any) -> None:
        for name, values in columns.items():
            self._scalars[name][rows] = values

    def _column_like(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.zeros((self.capacity * self._steps, *array.shape[1:]), array.dtype)

    def _open_segments(self, clients: Clients, state: Floats) -> None:
        if self._state is None:
            self._state = np.zeros((self.capacity, state.shape[1]), np.float32)
        while len(self._free) < len(clients):
            self._double_pool()
        self._free, segments = self._free[: -len(clients)], self._free[-len(clients) :]
        self._open[clients] = segments
        self._state[segments] = state

    def _double_pool(self) -> None:
        self._free += range(self.capacity, 2 * self.capacity)
        for pool in (self._scalars, self._observation, self._action, self._info):
            pool.update(zip(list(pool), _doubled(pool.values()), strict=True))
        self._valid_rows, self._state, self._mask = _doubled([self._valid_rows, self._state, self._mask])

    def _make_room_for(self, clients: Clients) -> None:
        if (missing := int(clients.max(initial=-1)) + 1 - len(self._open)) > 0:
            self._open = np.append(self._open, np.full(missing, _NONE))
            self._wants = np.append(self._wants, np.full(missing, _ACTION, np.int8))


def _doubled(arrays: Iterable[Any]) -> list[Any]:
    def doubled(array: NDArray[Any]) -> NDArray[Any]:
        larger = np.zeros((2 * len(array), *array.shape[1:]), array.dtype)  # Its new half takes no memory until used.
        larger[: len(array)] = array
        return larger

    return [None if array is None else doubled(array) for array in arrays]
