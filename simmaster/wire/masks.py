"""Action masks, each as one flat row of flags.

A *choice* is one number of a discrete action. A row has a flag for every value of every choice, in the
space's order: n for a Discrete, the sum of `nvec` for a MultiDiscrete, and two for each bit of a MultiBinary.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.wire.layout import Arrays, RowError, as_numbers
from simmaster.wire.leaves import children, choices, leaves
from simmaster.wire.paths import spell
from simmaster.wire.spaces import SpaceError, Spaces

Flags = NDArray[np.bool_]
MASK_KEY = "action_mask"
"""Where a mask is looked for, in an info and in a Dict observation."""


class MaskLayout:
    """How masks lie for one pair of spaces. If a mask comes both ways, an action must be legal in both."""

    def __init__(self, both: Spaces) -> None:
        self._space = both.action
        self._names: list[str] = []
        counts: list[int] = []
        for leaf in leaves(both.action):
            if (found := choices(leaf.space)) is not None:
                counts += found.count.ravel().tolist()
                self._names += [f"{spell('action', leaf.keys)}{list(at) or ''}" for at in np.ndindex(leaf.shape)]
        self._starts = np.cumsum([0, *counts])[:-1]
        self.width = sum(counts)
        parts = [leaf for leaf in leaves(both.observation) if leaf.keys[:1] == (MASK_KEY,)] if self.width else []
        self.observed = [leaf.path for leaf in parts]
        """The paths of an observation that are a mask, end to end."""
        if parts and (size := sum(math.prod(leaf.shape) for leaf in parts)) != self.width:
            raise SpaceError(f"the observation[{MASK_KEY!r}] {self._wrong_size(size)}.")

    def to_row(self, given: object, row: int) -> Flags:
        """A mask as users give it: flat, or nested as the action is, with None for a part that is all legal."""
        flat = as_numbers(given)
        try:
            mask = flat.ravel() if flat is not None else np.concatenate([[], *_parts(self._space, given)])
        except (LookupError, TypeError, ValueError):
            raise RowError(row, f"the action mask is {brief(given)}, not flags for {brief(self._space)}") from None
        if len(mask) != self.width:
            raise RowError(row, f"the action mask {self._wrong_size(len(mask))}")
        return _as_flags(mask[None], row)[0]  # type: ignore[no-any-return]

    def combine(self, given: Flags | None, observation: Arrays) -> Flags | None:
        """The rows that apply, from those `given` in infos and those in the observations."""
        if not self.observed:
            return given
        parts = [observation[path].reshape(len(observation[path]), -1) for path in self.observed]
        return _as_flags(np.concatenate(parts, axis=1), 0) & (True if given is None else given)

    def check(self, given: Flags | None, observation: Arrays, live: Flags | None = None) -> None:
        """Refuse a row, among the `live` ones, that leaves some choice no legal value."""
        if (mask := self.combine(given, observation)) is None:
            return
        stuck = ~np.logical_or.reduceat(mask, self._starts, axis=1)
        if (stuck := stuck if live is None else stuck & live[:, None]).any():
            row, choice = np.argwhere(stuck)[0].tolist()
            raise RowError(
                row, f"the {MASK_KEY} is empty: it allows no {self._names[choice]}, although the episode is not over"
            )

    def _wrong_size(self, size: int) -> str:
        return (
            f"has {size} flags, which does not fit the action space {brief(self._space)}: "
            f"that needs {self.width}, one for each value of each discrete choice"
        )


def _as_flags(rows: NDArray[Any], first_row: int) -> Flags:
    flags: Flags = rows.astype(bool)
    if rows.dtype != bool and (odd := flags != rows).any():
        row = first_row + int(np.argwhere(odd)[0, 0])
        raise RowError(row, f"the {MASK_KEY} holds {rows[odd][0]}; it must be 1 where an action is legal and 0 if not")
    return flags


def _parts(space: spaces.Space[Any], given: Any) -> Iterator[NDArray[Any]]:
    if (parts := children(space)) is not None:
        if isinstance(given, Mapping) and given.keys() - parts.keys():
            raise KeyError
        for key, part in parts.items():
            yield from _parts(part, given.get(key) if isinstance(given, Mapping) else given and given[key])
    elif (found := choices(space)) is not None:
        yield from [np.ones(found.count.sum())] if given is None else _ragged(given)


def _ragged(given: Any) -> Iterator[NDArray[Any]]:
    if (array := as_numbers(given)) is not None:
        yield array.ravel()
    elif isinstance(given, list | tuple):
        for item in given:
            yield from _ragged(item)
    else:
        raise TypeError
