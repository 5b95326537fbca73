"""Values of a space as rows of arrays, checked on the way in.

Everything between an environment and the network handles observations and actions as `Arrays`:
a map from path to an array with one row for each client. A Box or Discrete space has the one path `ROOT`.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.wire.spaces import SpaceError

Arrays = dict[str, NDArray[Any]]
ROOT = ""

_MOST_AXES = 32
_LARGEST = np.finfo(np.float32).max


class RowError(SpaceError):
    """One row does not fit its space."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def as_numbers(value: object) -> NDArray[Any] | None:
    """`value` as an array of numbers or booleans, or None if it is not one. It may come from anyone."""
    try:
        array = None if _has_text(value) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array is not None and array.dtype.kind in "biuf" and array.ndim <= _MOST_AXES else None


def _has_text(value: object) -> bool:
    """NumPy would pad every element of a list to the length of its longest text."""
    if not isinstance(value, list | tuple):
        return isinstance(value, str | bytes)
    return not set(map(type, value)) <= {int, float, bool} and any(map(_has_text, value))


class Layout:
    """How the values of one space lie in `Arrays`. `role` is "observation" or "action", for errors."""

    def __init__(self, space: spaces.Space[Any], role: str) -> None:
        assert space.shape is not None
        self._space, self._role = space, role
        self._shape, self._dtype = space.shape, np.dtype(space.dtype)

    def zeros(self, rows: int) -> Arrays:
        """Room for `rows` values."""
        return {ROOT: np.zeros((rows, *self._shape), self._dtype)}

    def write(self, arrays: Arrays, row: int, value: object) -> None:
        """Copy one value, as an environment gives it, into a row. It is cast, but never reshaped or rounded."""
        if type(value) is not np.ndarray or value.dtype != self._dtype or value.shape != self._shape:
            value = self._convert(value, self._shape, row)
        arrays[ROOT][row] = value

    def write_rows(self, arrays: Arrays, rows: NDArray[np.int64], values: Arrays) -> None:
        """The same for several rows at once."""
        array, shape = values.get(ROOT), (len(rows), *self._shape)
        if array is None or array.dtype != self._dtype or array.shape != shape:
            array = self._convert(array, shape, int(rows[0]))
        arrays[ROOT][rows] = array

    def read(self, arrays: Arrays, row: int) -> Any:
        """One row, as an environment takes it."""
        return arrays[ROOT][row, ...] if self._shape or isinstance(self._space, spaces.Box) else arrays[ROOT][row]

    def check(self, arrays: Arrays, rows: int) -> None:
        """Refuse anything but `rows` values of the right shape and dtype that are safe to compute with.

        A Box's bounds are not enforced: many sound environments overstep theirs.
        """
        array = arrays.get(ROOT)
        if len(arrays) != 1 or type(array) is not np.ndarray:
            raise SpaceError(f"the {self._role}s are {brief(arrays)}, not one array under the path {ROOT!r}")
        if array.shape != (rows, *self._shape) or array.dtype != self._dtype:
            expected = f"{self._dtype}{[rows, *self._shape]}"
            raise SpaceError(f"the {self._role}s are {array.dtype}{list(array.shape)}, not {expected}")
        if self._dtype.kind == "f":  # Networks compute in float32, so a larger float64 counts as infinite.
            sound, problem = np.abs(array) <= _LARGEST, "is not finite"
        elif isinstance(self._space, spaces.Discrete):
            start = int(self._space.start)
            sound, problem = (array >= start) & (array < start + int(self._space.n)), f"is outside {self._space}"
        else:
            return
        if not sound.all():
            row, *index = np.argwhere(~sound)[0].tolist()
            raise RowError(row, f"the {self._role}{index or ''} {problem}: {array[row, *index]}")

    def _convert(self, value: object, shape: tuple[int, ...], row: int) -> NDArray[Any]:
        if (given := as_numbers(value)) is None:
            hint = "; an array's keys must be msgpack bin, not str" if isinstance(value, dict) and "nd" in value else ""
            raise RowError(row, f"the {self._role} is {brief(value)}, not numbers of shape {shape}{hint}")
        if given.shape != shape and not given.size == np.prod(shape) == 1:
            raise RowError(row, f"the {self._role} has shape {given.shape}, but its space needs {shape}")
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(self._dtype, copy=False)
        if cast is not given and self._dtype.kind != "f" and (lost := cast != given).any():
            raise RowError(row, f"the {self._role} holds {given[lost][0]}, which its space's {self._dtype} cannot")
        return cast.reshape(shape)
