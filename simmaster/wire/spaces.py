"""Gymnasium spaces as plain data, for messages and checkpoints."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.errors import SimmasterError, brief, suggest

MAX_ELEMENTS = 1 << 24
"""The limit on the numbers in one observation or action."""

_KEYS = {"box": {"type", "low", "high", "shape", "dtype"}, "discrete": {"type", "n", "start", "dtype"}}


class SpaceError(SimmasterError, ValueError):
    """A space is not supported, or a value does not fit its space."""


class Spaces(NamedTuple):
    """What one client sees and does."""

    observation: spaces.Space[Any]
    action: spaces.Space[Any]

    def describe(self) -> dict[str, Any]:
        """As numbers, text, lists and maps."""
        return {role: describe_space(space, role) for role, space in self._asdict().items()}

    @classmethod
    def build(cls, description: Mapping[str, Any]) -> "Spaces":
        """The inverse of `describe`."""
        return cls(build_space(description.get("observation")), build_space(description.get("action")))


def describe_space(space: object, role: str) -> dict[str, Any]:
    """`space` as plain data. `role` is "observation" or "action", for the error."""
    if isinstance(space, spaces.Box):
        bounds = {"low": _describe_bound(space.low), "high": _describe_bound(space.high)}
        return {"type": "box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start), "dtype": str(space.dtype)}
    fix = "gymnasium.wrappers.FlattenObservation" if role == "observation" else "gymnasium.wrappers.TransformAction"
    raise SpaceError(
        f"the {role} space is {brief(space)}, but only Gymnasium's Box and Discrete are supported. "
        f"Wrap the environment, with {fix} for example."
    )


def build_space(description: object) -> spaces.Space[Any]:
    """The space that `description` stands for. It may come from anyone."""
    if not isinstance(description, Mapping) or not isinstance(kind := description.get("type"), str):
        raise SpaceError(f"{brief(description)} is not a space such as {{type: discrete, n: 2}}")
    if kind not in _KEYS:
        raise SpaceError(f"{brief(kind)} is not a type of space. {suggest(kind[:100], _KEYS)}")
    for key in description.keys() - _KEYS[kind]:
        raise SpaceError(f"a {kind} space has no key {brief(key)}. {suggest(str(key)[:100], _KEYS[kind])}")
    try:
        return _build_box(description) if kind == "box" else _build_discrete(description)
    except KeyError as error:
        raise SpaceError(f"a {kind} space needs the key {error}") from None
    except (AssertionError, OverflowError, TypeError, ValueError) as error:
        raise SpaceError(f"{brief(description)} is not a valid space: {str(error)[:200]}") from None


def _build_box(description: Mapping[str, Any]) -> spaces.Box:
    shape = description["shape"]
    shape = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
    if not all(type(size) is int for size in shape) or not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise ValueError(f"its shape must be whole numbers, for 1 to {MAX_ELEMENTS:,} elements in all")
    dtype = _dtype(description.get("dtype", "float32"))
    if dtype.kind == "f":
        widest: tuple[float, float] = (-math.inf, math.inf)
    else:
        widest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (
        np.broadcast_to(np.asarray(description.get(key, default), dtype), shape).copy()
        for key, default in zip(("low", "high"), widest, strict=True)
    )
    return spaces.Box(low, high, dtype=dtype.type)


def _build_discrete(description: Mapping[str, Any]) -> spaces.Discrete[Any]:
    if description["n"] > MAX_ELEMENTS:
        raise ValueError(f"n must be at most {MAX_ELEMENTS:,}")
    dtype = _dtype(description.get("dtype", "int64"))
    return spaces.Discrete(description["n"], start=description.get("start", 0), dtype=dtype.type)


def _dtype(name: object) -> np.dtype[Any]:
    known = ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "float16", "float32", "float64"]
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{brief(name)} is not a dtype. {suggest(brief(name), known)}")
    return np.dtype(str(name))


def _describe_bound(bound: NDArray[Any]) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()
