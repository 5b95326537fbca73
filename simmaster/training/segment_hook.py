"""Calling `TrainingMaster._on_segment` on each segment of a batch, and keeping its edits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import RunError, brief
from simmaster.segments import STEP_COLUMNS, Segments, StepColumns
from simmaster.spaces.layout import Arrays
from simmaster.spaces.nests import map_arrays


@dataclass(eq=False)
class Segment(StepColumns[NDArray[Any], Arrays]):
    """One client's consecutive steps, which may span episodes. Each column is [time, ...].

    Edit a column in place, or assign it an array of the same shape. Observations and actions are maps by path.
    """

    policy: str


def apply_segment_hook(hook: Callable[[Segment], object], segments: Segments, policy: str) -> Segments:
    """Call `hook` on each segment, and return the edited batch without the segments for which it returned False."""
    columns, keep = {name: getattr(segments, name) for name in STEP_COLUMNS}, []
    for index, length in enumerate(segments.valid.sum(0).tolist()):
        views = map_arrays(lambda column, where=(slice(length), index): column[where], columns)
        segment = Segment(**map_arrays(lambda view: view, views), policy=policy)  # It gets dicts of its own.
        verdict = hook(segment)
        if unknown := vars(segment).keys() - {*views, "policy"}:
            raise RunError(f"_on_segment set segment.{min(unknown)}, which is no column. They are {', '.join(views)}.")
        keep.append(not isinstance(verdict, bool | np.bool_) or bool(verdict))
        if keep[-1]:
            for name, view in views.items():
                _write_back(view, getattr(segment, name), f"segment.{name}")
    return segments.select(np.array(keep))


def _write_back(view: Any, edited: Any, name: str) -> None:
    if edited is view:
        return
    if isinstance(view, dict) and isinstance(edited, dict) and edited.keys() == view.keys():
        for key in view:
            _write_back(view[key], edited[key], f"{name}[{key!r}]")
    elif isinstance(view, np.ndarray) and np.shape(edited) == view.shape:
        view[...] = edited
    else:
        raise RunError(f"_on_segment may change only values, but {name} was {_form(view)} and is now {_form(edited)}.")


def _form(column: Any) -> str:
    if isinstance(column, dict):
        return f"a dict with the keys {list(column)}"
    return f"an array of shape {column.shape}" if isinstance(column, np.ndarray) else brief(column)
