"""Splitting a Dict or Tuple space into its leaves (Box, Discrete and so on), and naming each by a path.

A path is a JSON pointer, so `value["arm"]["angle"]` is at "/arm/angle". An index or a whole-number
key has a `#` in front: `value[0]` is at "/#0". A value that is not nested is at `ROOT`.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Keys = tuple[str | int, ...]
ROOT = ""


def to_path(keys: Iterable[str | int]) -> str:
    """Join the keys of a nested value into a path: ("arm", 0) gives "/arm/#0"."""
    return "".join(
        "/" + (key.replace("~", "~0").replace("/", "~1").replace("#", "~2") if isinstance(key, str) else f"#{key}")
        for key in keys
    )


def to_keys(path: str) -> Keys:
    """Split a path into its keys: "/arm/#0" gives ("arm", 0)."""
    return tuple(
        int(part[1:]) if part[:1] == "#" else part.replace("~2", "#").replace("~1", "/").replace("~0", "~")
        for part in path.split("/")[1:]
    )


def spell(role: str, keys: Keys) -> str:
    """Format keys for an error message, after the name `role`: observation['arm'][0]."""
    return role + "".join(f"[{key!r}]" for key in keys)


class Leaf(NamedTuple):
    """A Box, Discrete, MultiDiscrete or MultiBinary, and its place in a nested space."""

    path: str
    keys: Keys
    space: spaces.Space[Any]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Choices(NamedTuple):
    """The range of each element of a discrete space: `count` values from `start`. Both have the space's shape."""

    start: NDArray[np.int64]
    count: NDArray[np.int64]  # type: ignore[assignment]


def leaves(space: spaces.Space[Any]) -> list[Leaf]:
    """List the Box, Discrete, MultiDiscrete and MultiBinary parts of a space, depth first."""
    return [Leaf(to_path(keys), keys, part, part.shape or (), np.dtype(part.dtype)) for keys, part in _walk(space, ())]


def choices(space: spaces.Space[Any]) -> Choices | None:
    """Return the lowest value and the number of values of each element of a discrete space, or None for a Box."""
    if isinstance(space, spaces.Discrete):
        return Choices(np.array(space.start, np.int64), np.array(space.n, np.int64))
    if isinstance(space, spaces.MultiDiscrete):
        return Choices(space.start.astype(np.int64), space.nvec.astype(np.int64))
    if isinstance(space, spaces.MultiBinary):
        return Choices(np.zeros(space.shape, np.int64), np.full(space.shape, 2, np.int64))
    return None


def nest(space: spaces.Space[Any], parts: Iterator[Any]) -> Any:
    """Arrange a flat sequence of `parts`, in the order of `leaves`, into the dicts and tuples of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, parts) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, parts) for part in space.spaces)
    return next(parts)


def by_path(space: spaces.Space[Any], nested: Any) -> dict[str, Any]:
    """Flatten a value that is nested as `space` is into a dict of its parts, by path: the inverse of `nest`."""
    return {to_path(keys): reduce(getitem, keys, nested) for keys, _ in _walk(space, ())}


def children(space: object) -> Mapping[Any, Any] | None:
    """Return a Dict's spaces by key, a Tuple's by index, or None for any other space."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def _walk(space: spaces.Space[Any], keys: Keys) -> Iterator[tuple[Keys, spaces.Space[Any]]]:
    if (parts := children(space)) is None:
        yield keys, space
    else:
        for key, part in parts.items():
            yield from _walk(part, (*keys, key))
