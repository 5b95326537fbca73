"""Converting action masks to flat rows of flags, and checking them.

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
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, RowError, as_numbers
from simmaster.spaces.leaves import Keys, children, choices, leaves, spell, to_path

Flags = NDArray[np.bool_]
MASK_KEY = "action_mask"
"""Where a mask is looked for, in an info and in a Dict observation."""


class MaskLayout:
    """Flattens action masks. An action must be legal in both the info's mask and the observation's."""

    def __init__(self, both: Spaces) -> None:
        self._space = both.action
        self._leaves = [(leaf, found) for leaf in leaves(both.action) if (found := choices(leaf.space)) is not None]
        counts = [count for _, found in self._leaves for count in found.count.ravel().tolist()]
        self._starts = np.cumsum([0, *counts])[:-1]
        self.width = sum(counts)
        given = (children(both.observation) or {}).get(MASK_KEY) if self.width else None
        self.observed = [] if given is None else list(_observed(both.action, given, (MASK_KEY,)))
        """The paths of an observation that are a mask, in the order of the flags."""

    def to_row(self, given: object, row: int) -> Flags:
        """Flatten a user's mask: flat, or nested like the action with None for all legal. `row` is for errors."""
        if (mask := as_numbers(given)) is None or mask.size != self.width or not self.width:
            try:
                mask = np.concatenate([[], *_flatten_mask(self._space, given, ())])
            except SpaceError as error:
                raise RowError(row, str(error)) from None
        return _as_flags(mask.reshape(1, -1), row)[0]  # type: ignore[no-any-return]

    def combine(self, given: Flags | None, observation: Arrays) -> Flags | None:
        """Intersect the masks `given` in infos with those in the observations. None allows every action."""
        if not self.observed:
            return given
        parts = [observation[path].reshape(len(observation[path]), -1) for path in self.observed]
        return _as_flags(np.concatenate(parts, axis=1), 0) & (True if given is None else given)

    def allows(self, mask: Flags, action: Arrays) -> Flags:
        """Return whether each row's action, as the environment takes it, is legal under that row's mask."""
        values = [(action[leaf.path] - found.start).reshape(len(mask), -1) for leaf, found in self._leaves]
        columns = np.concatenate(values, axis=1).astype(np.int64) + self._starts
        return np.asarray(np.take_along_axis(mask, columns, axis=1).all(axis=1))

    def check(self, given: Flags | None, observation: Arrays, live: Flags | None = None) -> None:
        """Raise `RowError` if a row's masks leave a discrete action no legal value. Only `live` rows count."""
        if (mask := self.combine(given, observation)) is None:
            return
        stuck = ~np.logical_or.reduceat(mask, self._starts, axis=1)
        if (stuck := stuck if live is None else stuck & live[:, None]).any():
            row, choice = np.argwhere(stuck)[0].tolist()
            keys, at = [(leaf.keys, at) for leaf, _ in self._leaves for at in np.ndindex(leaf.shape)][choice]
            name = f"{spell('action', keys)}{list(at) or ''}"
            raise RowError(row, f"the {MASK_KEY} is empty: it allows no {name}, although the episode is not over")


def _as_flags(rows: NDArray[Any], first_row: int) -> Flags:
    flags: Flags = rows.astype(bool)
    if rows.dtype != bool and (odd := flags != rows).any():
        row = first_row + int(np.argwhere(odd)[0, 0])
        raise RowError(row, f"the {MASK_KEY} holds {rows[odd][0]}; it must be 1 where an action is legal and 0 if not")
    return flags


def _observed(action: spaces.Space[Any], mask: spaces.Space[Any], keys: Keys) -> Iterator[str]:
    """Yield the paths of the mask's arrays in an observation, in the action's order. Dicts are matched by key."""
    actions, masks = children(action), children(mask)
    if actions is None or masks is None:
        _check_size(sum(math.prod(leaf.shape) for leaf in leaves(mask)), action, spell("observation", keys))
        yield from (to_path((*keys, *leaf.keys)) for leaf in leaves(mask))
        return
    for key in (key for key, part in actions.items() if _width(part)):
        if key not in masks:
            raise SpaceError(f"the {spell('observation', keys)} has no entry {key!r}, although the action has")
        yield from _observed(actions[key], masks[key], (*keys, key))


def _flatten_mask(action: spaces.Space[Any], mask: Any, keys: Keys) -> Iterator[NDArray[Any]]:
    name, actions = spell("action mask", keys), children(action)
    is_sequence = isinstance(mask, list | tuple) and as_numbers(mask) is None
    if mask is None:
        yield np.ones(_width(action))
    elif actions is not None and (is_sequence or isinstance(mask, Mapping)):
        masks = dict(enumerate(mask)) if is_sequence else mask
        if masks.keys() - actions.keys():
            raise SpaceError(f"the {name} is {brief(mask)}, not flags for {brief(action)}")
        for key, part in actions.items():
            yield from _flatten_mask(part, masks.get(key), (*keys, key))
    else:
        flags = np.concatenate([[], *_ragged(mask, name)])
        _check_size(len(flags), action, name)
        yield flags


def _ragged(mask: Any, name: str) -> Iterator[NDArray[Any]]:
    if (array := as_numbers(mask)) is not None:
        yield array.ravel()
    elif isinstance(mask, list | tuple):
        for item in mask:
            yield from _ragged(item, name)
    else:
        raise SpaceError(f"the {name} holds {brief(mask)}, not flags")


def _check_size(size: int, action: spaces.Space[Any], name: str) -> None:
    if size != (width := _width(action)) or not width:
        raise SpaceError(
            f"the {name} has {size} flags, which does not fit the action space {brief(action)}: "
            f"that needs {width}, one for each value of each discrete choice"
        )


def _width(action: spaces.Space[Any]) -> int:
    return sum(int(found.count.sum()) for leaf in leaves(action) if (found := choices(leaf.space)) is not None)
