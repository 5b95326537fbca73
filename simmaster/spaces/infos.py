"""Extracting numbers from an environment's `info`, which may hold anything."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from simmaster.errors import brief
from simmaster.spaces.description import SpaceError
from simmaster.spaces.layout import Arrays, RowError, as_numbers
from simmaster.spaces.masks import MASK_KEY

MAX_NUMBERS = 64
_LONGEST_NAME = 100
_MAX_DEPTH = 3
_LARGEST = 1e30
_MAPPINGS = (dict, Mapping)  # The first is the quicker to test for.


class InfoColumns:
    """Batches the info entries named in `keys` as float32 arrays. Shapes must not change, and missing rows are 0."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self.keys = list(keys)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def write(self, columns: Arrays, row: int, rows: int, info: object) -> None:
        """Copy one info's entries into row `row` of `columns`. A new column is allocated with `rows` rows."""
        for key in self.keys:
            if isinstance(info, Mapping) and info.get(key) is not None:
                if (value := as_numbers(info[key])) is None or not (np.abs(value) <= np.float64(_LARGEST)).all():
                    raise RowError(
                        row, f"the info[{key!r}] is {brief(info[key])}, but env.info_keys needs finite numbers"
                    )
                self._check_shape(key, value.shape, row)
                if key not in columns:
                    columns[key] = np.zeros((rows, *value.shape), np.float32)
                columns[key][row] = value

    def check(self, columns: Arrays, rows: int) -> None:
        """Raise `SpaceError` unless each untrusted column is `rows` rows of finite float32, in its usual shape."""
        for key, column in columns.items():
            sound = type(key) is str and type(column) is np.ndarray and column.dtype == np.float32
            if not sound or column.shape[:1] != (rows,) or not np.isfinite(column).all():
                raise SpaceError(f"the info's {brief(key)} is not {rows} rows of finite float32 numbers")
            self._check_shape(key, column.shape[1:], 0)

    def _check_shape(self, key: str, shape: tuple[int, ...], row: int) -> None:
        if key not in self._shapes and len(self._shapes) >= MAX_NUMBERS:
            raise RowError(row, f"infos may have {MAX_NUMBERS} columns at most")
        if shape != (first := self._shapes.setdefault(key, shape)):
            raise RowError(row, f"the info[{brief(key)}] has shape {shape}, but it had {first} before")


def numbers_in(info: object) -> dict[str, float]:
    """Return up to `MAX_NUMBERS` finite scalars from an info, as floats. Nested keys are joined: "reward.speed"."""
    return dict(itertools.islice(_numbers(info, "", 1), MAX_NUMBERS)) if isinstance(info, _MAPPINGS) and info else {}


def mean_infos(infos: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return the mean of each key over the infos that have it, for the first `MAX_NUMBERS` keys."""
    values = defaultdict(list)
    for info in infos:
        for name, value in info.items():
            values[name].append(value)
    return {name: statistics.fmean(values[name]) for name in itertools.islice(values, MAX_NUMBERS)}


def _numbers(info: Mapping[object, object], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if not isinstance(key, str) or key == MASK_KEY or len(name := prefix + key) > _LONGEST_NAME:
            continue
        if isinstance(value, (np.generic, np.ndarray)) and value.size == 1:
            value = value.item()
        if isinstance(value, (float, int)) and abs(value) < _LARGEST:
            yield name, float(value)
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from _numbers(value, f"{name}.", depth + 1)
