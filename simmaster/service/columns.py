"""Validating the rollouts sent to the trainer service: a dict of columns with RLlib's names, a row per step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.errors import brief, nearest
from simmaster.service.protocol import BadJob
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Arrays, Layout, RowError, as_numbers
from simmaster.spaces.leaves import Leaf, children, choices, leaves, nest
from simmaster.spaces.masks import MASK_KEY, MaskLayout
from simmaster.wire.codec import MAX_MESSAGE_BYTES
from simmaster.wire.messages import MAX_REWARD

Columns = dict[str, Any]
"""An array by name, or `Arrays` for `obs`, `new_obs` and `actions`. `dones` has become the two endings."""

_NUMBERS = ("rewards", "action_logp", "vf_preds")
_ENDINGS = ("terminateds", "truncateds")
_ALTERNATIVES = {"dones": " (or 'terminateds' and 'truncateds')"} | dict.fromkeys(_ENDINGS, " (or 'dones')")
_OPTIONAL = ("new_obs", "eps_id", MASK_KEY)
_ROUNDING = 1e-3


def read_columns(rollouts: Any, both: Spaces) -> Columns:
    """Validate rollouts against `both` spaces and return arrays, or raise `BadJob`. Unknown columns are ignored."""
    columns: Columns = {}
    for name in _names_in(rollouts):
        with _naming(name):
            columns[name] = _read(name, rollouts[name], both)
    lengths = [_length(column) for column in columns.values()]
    usual = max(lengths, key=lengths.count)
    for name, length in zip(columns, lengths, strict=True):
        if length != usual:
            other = list(columns)[lengths.index(usual)]
            raise BadJob(f"the columns have unequal lengths: {name!r} has {length} rows, but {other!r} has {usual}.")
    if "dones" in columns:
        dones = columns.pop("dones")
        columns |= {"terminateds": dones, "truncateds": np.zeros_like(dones)}
    is_discrete = all(choices(leaf.space) is not None for leaf in leaves(both.action))
    if is_discrete and (bad := np.flatnonzero(columns["action_logp"] > _ROUNDING)).size:
        raise BadJob(f"row {bad[0]} of the column 'action_logp' is above 0. Give the logarithm of the probability.")
    with _naming("obs"):
        mask = MaskLayout(both).combine(columns.get(MASK_KEY), columns["obs"])
    if mask is not None:
        with _naming("actions"):
            _check_legal(columns["actions"], both.action, mask)
    return columns


def for_wire(columns: Columns, both: Spaces) -> dict[str, Any]:
    """Convert validated columns to rollouts to send. Tuples become dicts by index, since a list would mean rows."""
    wire = dict(columns)
    for name in columns.keys() & {"obs", "new_obs", "actions"}:
        space = both.action if name == "actions" else both.observation
        wire[name] = _without_tuples(nest(space, (columns[name][leaf.path] for leaf in leaves(space))))
    return wire


def is_empty(rollouts: object) -> bool:
    if not isinstance(rollouts, Mapping):
        return rollouts is None
    return all(column is None or _length(column) == 0 for column in rollouts.values())


def _names_in(rollouts: object) -> list[str]:
    if not isinstance(rollouts, Mapping):
        raise BadJob(f"the rollouts are a {type(rollouts).__name__}, not a dict of columns.")
    present = [name for name, column in rollouts.items() if column is not None]
    pair = [name in present for name in _ENDINGS]
    endings = _ENDINGS if all(pair) or (any(pair) and "dones" not in present) else ("dones",)
    for name in (needed := ["obs", "actions", *_NUMBERS, *endings]):
        if name not in present:
            spare = [str(each) for each in present if each not in (*needed, *_OPTIONAL)]
            hint = f" Is it {brief(match)}?" if (match := nearest(name, spare)) else ""
            raise BadJob(f"the rollouts lack the column {name!r}{_ALTERNATIVES.get(name, '')}.{hint}")
    return needed + [name for name in _OPTIONAL if name in present]


def _read(name: str, column: Any, both: Spaces) -> Any:
    if not (rows := _length(column)):
        raise BadJob(f"the column {name!r} is {brief(column)}, not a list or an array with a row for each step.")
    if name in ("obs", "new_obs"):
        return _by_path(column, both.observation, "observation")
    if name == "actions":
        return _by_path(column, _unclipped(both.action), "action")
    if isinstance(column, Mapping):
        raise BadJob(f"the column {name!r} is a dict, not a list or an array with a row for each step.")
    if name == MASK_KEY:
        masks = MaskLayout(both)
        _check_size(rows * masks.width)
        return np.array([masks.to_row(mask, row) for row, mask in enumerate(column)])
    if name == "eps_id":
        return _episode_numbers(column)
    if (array := as_numbers(column)) is None or array.shape not in ((rows,), (rows, 1)):
        for row, value in enumerate(column):
            if (number := as_numbers(value)) is None or number.size != 1:
                raise RowError(row, f"{brief(value)} is not one plain number")
        raise SpaceError("the rows differ in shape")
    array = array.reshape(rows)
    valid = np.abs(array.astype(float)) <= MAX_REWARD if name in _NUMBERS else (array == 0) | (array == 1)
    if bad := np.flatnonzero(~valid).tolist():
        wanted = f"a finite number within ±{MAX_REWARD:g}" if name in _NUMBERS else "true or false"
        raise RowError(bad[0], f"{array[bad[0]]} is not {wanted}")
    return array.astype(np.float32 if name in _NUMBERS else bool)


def _by_path(column: Any, space: spaces.Space[Any], role: str) -> Arrays:
    """Convert a column (a list of values, or nested arrays) to a flat dict of arrays. `role` names it in errors."""
    layout = Layout(space, role)
    is_batched_tuple = isinstance(column, tuple) and all(isinstance(part, np.ndarray) for part in column)
    if isinstance(column, Mapping) or (isinstance(space, spaces.Tuple) and is_batched_tuple):
        rows = _length(layout.pick(layout.leaves[0], column, 0)) or 0
        arrays = layout.from_batch(column, rows)
    elif children(space) is None and not isinstance(column, list | tuple) and as_numbers(column) is not None:
        arrays = layout.from_batch(_as_batch(column, layout.leaves[0]), rows := len(column))
    else:
        _check_size((rows := len(column)) * layout.row_bytes)
        arrays = layout.zeros(rows)
        for row, value in enumerate(column):
            layout.write(arrays, row, value)
    layout.check(arrays, rows)
    return arrays


def _as_batch(column: Any, leaf: Leaf) -> NDArray[Any]:
    """Return a column as an array. If each row is one number, reshape it to [rows, *leaf.shape]."""
    array = np.asarray(column)
    is_single = array.size == len(array) and np.prod(leaf.shape) == 1
    return array.reshape(len(array), *leaf.shape) if is_single else array


def _unclipped(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """Return an action space with unbounded Boxes, to hold samples before clipping."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _unclipped(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_unclipped, space.spaces))
    return spaces.Box(-np.inf, np.inf, space.shape) if isinstance(space, spaces.Box) else space


def _episode_numbers(ids: Any) -> NDArray[np.int64]:
    """Number the episodes from 0, by row, starting a new one wherever the id differs from the row before."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    for row, each in enumerate(ids):
        if not isinstance(each, str | bytes | int | float | np.number) or each != each:
            raise RowError(row, f"{brief(each)} is not a number or text")
    return np.cumsum([0, *(ids[row] != ids[row - 1] for row in range(1, len(ids)))])


def _check_legal(actions: Arrays, space: spaces.Space[Any], mask: NDArray[np.bool_]) -> None:
    first = 0
    for leaf in leaves(space):
        if (found := choices(leaf.space)) is not None:
            counts = found.count.ravel()
            flags = (actions[leaf.path] - found.start).reshape(len(mask), -1) + first + counts.cumsum() - counts
            if bad := np.flatnonzero(~np.take_along_axis(mask, flags.astype(np.int64), 1).all(1)).tolist():
                raise RowError(bad[0], f"{actions[leaf.path][bad[0]]} is an action that its {MASK_KEY} forbids")
            first += int(counts.sum())


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise SpaceError(f"the rows would take {size:,} bytes, but a job may have {MAX_MESSAGE_BYTES:,}")


def _length(column: object) -> int | None:
    if isinstance(column, Mapping):
        return _length(next(iter(column.values()), None))
    return len(column) if isinstance(column, list | tuple) or getattr(column, "ndim", 0) else None  # type: ignore[arg-type]


def _without_tuples(value: Any) -> Any:
    parts = dict(enumerate(value)) if isinstance(value, tuple) else value
    return {key: _without_tuples(part) for key, part in parts.items()} if isinstance(parts, dict) else parts


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except SpaceError as error:
        where = f"row {error.row} of " if isinstance(error, RowError) else ""
        raise BadJob(f"in {where}the column {name!r}, {error}.") from None
