"""`Layout`: checking observations or actions against their space, and converting them to and from batches.

Everything between an environment and the network handles such a batch as `Arrays`: a dict from a part's path in
the space, such as "/arm/angle", to an array with one row for each agent.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.spaces.description import SpaceError
from simmaster.spaces.leaves import ROOT, Choices, Leaf, choices, leaves, nest, spell

Arrays = dict[str, NDArray[Any]]

_MOST_AXES = 32
_LARGEST = np.array(np.finfo(np.float32).max)


class RowError(SpaceError):
    """The value at index `row` of a batch is invalid, for example because it does not fit its space."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def all_true(flags: NDArray[np.bool_]) -> bool:
    """Whether every flag is set. On a message's few rows, searching the bytes is ten times as quick as `all`."""
    return 0 not in flags.tobytes()


def any_true(flags: NDArray[np.bool_]) -> bool:
    """Whether any flag is set, as quickly as `all_true`."""
    return 1 in flags.tobytes()


def as_numbers(value: object) -> NDArray[Any] | None:
    """Convert an untrusted value to an array of numbers or booleans, or return None if it is not one."""
    try:
        array = None if _has_text(value) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array is not None and array.dtype.kind in "biuf" and array.ndim <= _MOST_AXES else None


def _has_text(value: object) -> bool:
    """Whether there is any text in `value`. NumPy would pad every element to the length of the longest."""
    if not isinstance(value, list | tuple):
        return isinstance(value, str | bytes)
    return not set(map(type, value)) <= {int, float, bool} and any(map(_has_text, value))


class Layout:
    """Converts one space's values to and from batches (`Arrays`). `role` is "observation" or "action", for errors.

    A value is cast on its way in, but never reshaped or rounded.
    """

    def __init__(self, space: spaces.Space[Any], role: str) -> None:
        self.leaves = leaves(space)
        self._space, self._role = space, role
        self._nested = self.leaves[0].path != ROOT
        ranges = {leaf.path: found for leaf in self.leaves if (found := choices(leaf.space)) is not None}
        self._starts = {path: found.start for path, found in ranges.items()}
        self._tests = {leaf.path: _test_for(leaf.dtype, ranges.get(leaf.path)) for leaf in self.leaves}

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    def zeros(self, rows: int) -> Arrays:
        return {leaf.path: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves}

    def blanks(self, rows: int) -> Arrays:
        """Allocate a batch of `rows` placeholders: zeros, or a discrete space's lowest value."""
        arrays = self.zeros(rows)
        for path, start in self._starts.items():
            arrays[path][:] = start
        return arrays

    def clear(self, arrays: Arrays, rows: Any) -> None:
        """Overwrite these rows with placeholders: zeros, or a discrete space's lowest value."""
        for path, array in arrays.items():
            array[rows] = self._starts.get(path, 0)

    def write(self, arrays: Arrays, row: int, value: object) -> None:
        """Copy one value, nested as an environment gives it, into row `row` of the batch `arrays`."""
        for leaf in self.leaves:
            part = self.pick(leaf, value, row) if self._nested else value
            if type(part) is not np.ndarray or part.dtype != leaf.dtype or part.shape != leaf.shape:
                part = self._convert(leaf, part, leaf.shape, row)
            arrays[leaf.path][row] = part

    def writer(self, arrays: Arrays) -> Callable[[int, Any], None]:
        """Return `write` bound to the batch `arrays`, with a short cut for an array that fits as it is."""
        write = partial(self.write, arrays)
        if self._nested:
            return write
        array, dtype, shape = arrays[ROOT], self.leaves[0].dtype, self.leaves[0].shape

        def write_array(row: int, value: Any) -> None:
            if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
                array[row] = value
            else:
                write(row, value)

        return write_array

    def write_rows(self, arrays: Arrays, rows: NDArray[np.int64], values: Arrays) -> None:
        """Copy the batch `values` into the given `rows` of the batch `arrays`, casting it to the space's dtypes."""
        for path, array in self.cast(values, len(rows), int(rows[0])).items():
            arrays[path][rows] = array

    def cast(self, values: Arrays, rows: int, first_row: int = 0) -> Arrays:
        """Return a batch of `rows` values in the space's dtypes, perhaps uncopied. `first_row` is for errors."""
        arrays = {}
        for leaf in self.leaves:
            array, shape = values.get(leaf.path), (rows, *leaf.shape)
            if array is None or array.dtype != leaf.dtype or array.shape != shape:
                array = self._convert(leaf, array, shape, first_row)
            arrays[leaf.path] = array
        return arrays

    def from_batch(self, batch: object, rows: int) -> Arrays:
        """Check a vector environment's batch of `rows` values, and return an array for each path, perhaps uncopied."""
        return {
            leaf.path: self._convert(leaf, self.pick(leaf, batch, 0), (rows, *leaf.shape), 0) for leaf in self.leaves
        }

    def to_batch(self, arrays: Arrays) -> Any:
        """Return `arrays` nested in the space's dicts and tuples, as a vector environment expects."""
        return nest(self._space, (arrays[leaf.path] for leaf in self.leaves))

    def read(self, arrays: Arrays, row: int) -> Any:
        """Return one row of the batch, nested in the space's dicts and tuples as an environment expects."""
        if not self._nested:
            return _read(self.leaves[0], arrays, row)
        return nest(self._space, (_read(leaf, arrays, row) for leaf in self.leaves))

    def read_all(self, arrays: Arrays) -> Sequence[Any] | NDArray[Any]:
        """Return every row of the batch, as `read` gives it."""
        leaf = self.leaves[0]
        if not self._nested and (leaf.shape or type(leaf.space) is spaces.Discrete):
            return arrays[ROOT]
        return [self.read(arrays, row) for row in range(len(arrays[leaf.path]))]

    def pick(self, leaf: Leaf, value: Any, row: int) -> Any:
        """Index a nested value by `leaf.keys`, ignoring extra keys. A missing key raises `RowError` for `row`."""
        for depth, key in enumerate(leaf.keys):
            try:
                value = value[key]
            except (LookupError, TypeError):
                found = f"has the keys {brief(list(value))}" if isinstance(value, dict) else f"is {brief(value)}"
                name = spell(self._role, leaf.keys[:depth])
                raise RowError(row, f"the {name} {found}, but its space needs the entry {key!r}") from None
        return value

    def check(self, arrays: Arrays, rows: int) -> None:
        """Raise `SpaceError` for a wrong shape or dtype, a non-finite float or an out-of-range discrete value.

        A Box's bounds are not enforced: many sound environments overstep theirs.
        """
        for leaf in self.leaves:
            path, keys, _, shape, dtype = leaf
            if type(array := arrays.get(path)) is not np.ndarray or len(arrays) != len(self.leaves):
                paths = brief([leaf.path for leaf in self.leaves])
                raise SpaceError(f"the {self._role}s are {brief(arrays)}, not one array under each path of {paths}")
            if array.shape != (rows, *shape) or array.dtype != dtype:
                found, expected = f"{array.dtype}{list(array.shape)}", f"{dtype}{[rows, *shape]}"
                raise SpaceError(f"the {spell(f'{self._role}s', keys)} are {found}, not {expected}")
            if (test := self._tests[path]) and not all_true(sound := test(array)):
                row, *index = np.argwhere(~sound)[0].tolist()
                problem = "is not finite" if dtype.kind == "f" else f"is outside {brief(leaf.space)}"
                raise RowError(row, f"the {spell(self._role, keys)}{index or ''} {problem}: {array[row, *index]}")

    def _convert(self, leaf: Leaf, value: object, shape: tuple[int, ...], row: int) -> NDArray[Any]:
        def misfit(problem: str, at: int = row) -> RowError:
            return RowError(at, f"the {spell(self._role, leaf.keys)} {problem}")

        if (given := as_numbers(value)) is None:
            hint = "; an array's keys must be msgpack bin, not str" if isinstance(value, dict) and "nd" in value else ""
            raise misfit(f"is {brief(value)}, not numbers of shape {shape}{hint}")
        if given.shape != shape and not given.size == math.prod(shape) == 1:
            raise misfit(f"has shape {given.shape}, but its space needs {shape}")
        if given.dtype == leaf.dtype:
            return given.reshape(shape)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(leaf.dtype)
        if leaf.dtype.kind != "f" and (lost := cast != given).any():
            later = int(np.argwhere(lost.reshape(shape))[0, 0]) if shape != leaf.shape else 0
            raise misfit(f"holds {given[lost][0]}, which its space's {leaf.dtype} cannot", row + later)
        return cast.reshape(shape)


def _test_for(dtype: np.dtype[Any], allowed: Choices | None) -> Callable[[NDArray[Any]], Any] | None:
    """Return a function that marks the sound numbers in a leaf's array, or None if every number is sound."""
    if allowed is not None:
        return partial(_is_within, allowed.start, np.asarray(allowed.start + allowed.count))
    if dtype.kind != "f":
        return None
    return np.isfinite if dtype.itemsize <= 4 else _fits_float32


def _is_within(start: NDArray[np.int64], stop: NDArray[np.int64], array: NDArray[Any]) -> Any:
    return (array >= start) & (array < stop)


def _fits_float32(array: NDArray[Any]) -> Any:
    return np.abs(array) <= _LARGEST  # Networks compute in float32, so a larger float64 counts as infinite.


def _read(leaf: Leaf, arrays: Arrays, row: int) -> Any:
    """Return one row of the array for `leaf`: a scalar for a Discrete, and otherwise an array, even a 0-d one."""
    return arrays[leaf.path][row] if isinstance(leaf.space, spaces.Discrete) else arrays[leaf.path][row, ...]
