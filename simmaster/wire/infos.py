"""The numbers in an `info`, which may hold anything."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from simmaster.wire.masks import MASK_KEY

MAX_NUMBERS = 64
_LONGEST_NAME = 100
_MAX_DEPTH = 3


def numbers_in(info: object) -> dict[str, float]:
    """The first few finite numbers and flags under text keys. A nested one is named as in "reward.speed"."""
    return dict(itertools.islice(_numbers(info, "", 1), MAX_NUMBERS)) if isinstance(info, Mapping) and info else {}


def mean_infos(infos: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each of the first few names, over the infos that have it."""
    values = defaultdict(list)
    for info in infos:
        for name, value in info.items():
            values[name].append(value)
    return {name: statistics.fmean(values[name]) for name in itertools.islice(values, MAX_NUMBERS)}


def _numbers(info: Mapping[object, object], prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if not isinstance(key, str) or key == MASK_KEY or len(name := prefix + key) > _LONGEST_NAME:
            continue
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, int | float) and abs(value) < 1e30:
            yield name, float(value)
        elif isinstance(value, Mapping) and depth < _MAX_DEPTH:
            yield from _numbers(value, f"{name}.", depth + 1)
