"""Mapping, stacking and flattening arrays nested in dicts and tuples (like pytrees), without needing a space."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from simmaster.errors import brief
from simmaster.spaces.description import SpaceError
from simmaster.spaces.layout import Arrays, as_numbers
from simmaster.spaces.leaves import ROOT, to_keys, to_path


def map_arrays(function: Callable[..., Any], nest: Any) -> Any:
    """Apply `function` to each array or tensor in any dicts and tuples. None stays None."""
    if isinstance(nest, dict):
        return {key: map_arrays(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return tuple([map_arrays(function, item) for item in nest])
    return None if nest is None else function(nest)


def concatenate(nests: Sequence[Any], join: Callable[[list[Any]], Any] = np.concatenate) -> Any:
    """Join the rows of arrays that are nested alike in dicts and tuples. For tensors, `join` is `torch.cat`."""
    if isinstance(nests[0], dict):
        return {key: concatenate([each[key] for each in nests], join) for key in nests[0]}
    if isinstance(nests[0], tuple):
        return tuple(concatenate(parts, join) for parts in zip(*nests, strict=True))
    return join(list(nests))


def stack(rows: Sequence[Any]) -> Any:
    """Stack nested values of the same structure along a new first axis, keeping their dicts and tuples."""
    return concatenate(rows, np.array)


def flatten(nest: Any, path: str = ROOT) -> Arrays:
    """Copy a nested value into a flat dict of arrays, keyed like "/arm/angle". A tuple of scalars is one array."""
    if isinstance(nest, tuple) and not all(map(np.isscalar, nest)):
        nest = dict(enumerate(nest))
    if isinstance(nest, dict) and nest and all(type(key) in (str, int) for key in nest):
        parts = (flatten(item, path + to_path([key])) for key, item in nest.items())
        return {path: array for part in parts for path, array in part.items()}
    if (array := as_numbers(nest)) is None:
        raise SpaceError(f"{brief(nest)} is not numbers, or a map from text to numbers")
    return {path: array.copy()}


def row_of(arrays: Arrays, row: int) -> Any:
    """Return a nested copy of one row of a batch, which keeps no other row alive. Scalars become Python numbers."""
    return unflatten(
        {path: array[row].copy() if array.ndim > 1 else array[row].item() for path, array in arrays.items()}
    )


def unflatten(arrays: dict[str, Any]) -> Any:
    """Rebuild nested dicts and tuples from a flat dict keyed like "/arm/angle": the inverse of `flatten`."""
    if ROOT in arrays:
        return arrays[ROOT]
    nest: dict[Any, Any] = {}
    for path, array in arrays.items():
        *above, last = to_keys(path)
        branch = nest
        for key in above:
            branch = branch.setdefault(key, {})
        branch[last] = array
    return _with_tuples(nest)


def _with_tuples(nest: Any) -> Any:
    if not isinstance(nest, dict):
        return nest
    if nest.keys() == set(range(len(nest))):
        return tuple(_with_tuples(nest[index]) for index in range(len(nest)))
    return {key: _with_tuples(item) for key, item in nest.items()}
