"""Showing a batch's segments to `TrainingMaster._on_segment`, one by one, and keeping its edits."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import RunError, brief
from simmaster.segments import Segments
from simmaster.spaces.layout import Arrays
from simmaster.spaces.nests import map_arrays


@dataclass(slots=True, eq=False)
class Segment:
    """One client's consecutive steps, which may span episodes. Each column is [time, ...].

    Edit a column in place, or assign it an array of the same shape.
    """

    observation: Arrays
    """By path."""
    action: Arrays
    """By path, as sampled."""
    action_mask: NDArray[np.bool_] | None
    info: Arrays
    """By key."""
    first: NDArray[np.bool_]
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    log_prob: NDArray[np.float32]
    value: NDArray[np.float32]
    next_value: NDArray[np.float32]
    version: NDArray[np.int64]
    policy: str


_COLUMNS = [field.name for field in fields(Segment) if field.name != "policy"]


def sift(hook: Callable[[Segment], object], segments: Segments) -> Segments:
    """Those for which `hook` does not return False, as it has left them."""
    columns, keep = {name: getattr(segments, name) for name in _COLUMNS}, []
    for index, length in enumerate(segments.valid.sum(0).tolist()):
        views = map_arrays(lambda column, where=(slice(length), index): column[where], columns)
        segment = Segment(**map_arrays(lambda view: view, views), policy=segments.policy)  # With dicts of its own.
        verdict = hook(segment)
        keep.append(not isinstance(verdict, bool | np.bool_) or bool(verdict))
        for name, view in views.items() if keep[-1] else ():
            _write_back(view, getattr(segment, name), f"segment.{name}")
    return segments.select(np.array(keep))


def _write_back(view: Any, left: Any, name: str) -> None:
    if left is view:
        return
    if isinstance(view, dict) and isinstance(left, dict) and left.keys() == view.keys():
        for key in view:
            _write_back(view[key], left[key], f"{name}[{key!r}]")
    elif isinstance(view, np.ndarray) and np.shape(left) == view.shape:
        view[...] = left
    else:
        raise RunError(f"_on_segment may change only values, but {name} was {_form(view)} and is now {_form(left)}.")


def _form(column: Any) -> str:
    if isinstance(column, dict):
        return f"a dict with the keys {list(column)}"
    return f"an array of shape {column.shape}" if isinstance(column, np.ndarray) else brief(column)
