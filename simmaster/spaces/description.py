"""Describing Gymnasium spaces as plain data for messages and checkpoints, and rebuilding them safely."""

import json
import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.errors import ConfigError, SimmasterError, brief, suggest
from simmaster.spaces.leaves import Keys, children, leaves, spell

MAX_ELEMENTS = 1 << 24
"""The limit on the numbers in one observation or action."""

_MAX_DEPTH = 12
_MAX_PARTS = 4096
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_KEYS = {
    "box": {"type", "low", "high", "shape", "dtype"},
    "discrete": {"type", "n", "start", "dtype"},
    "multi_discrete": {"type", "nvec", "start", "dtype"},
    "multi_binary": {"type", "n"},
    "dict": {"type", "spaces"},
    "tuple": {"type", "spaces"},
}


class SpaceError(SimmasterError, ValueError):
    """A space is not supported, or a value does not fit its space."""


class Spaces(NamedTuple):
    """One agent's observation space and action space."""

    observation: spaces.Space[Any]
    action: spaces.Space[Any]

    def describe(self) -> dict[str, Any]:
        return {role: describe_space(space, role) for role, space in self._asdict().items()}

    def fit(self, trained: "Spaces") -> bool:
        """Whether a policy for the `trained` spaces can act in these. Only the observations' bounds may differ."""
        return _unbounded(self.observation) == _unbounded(trained.observation) and self.action == trained.action

    def check_fit(self, trained: "Spaces") -> None:
        """Raise a `ConfigError` that shows both, unless a policy for the `trained` spaces can act in these."""
        if not self.fit(trained):
            raise ConfigError(f"the environment's spaces are {tuple(self)}, but the policy's are {tuple(trained)}.")

    def is_like(self, other: "Spaces") -> bool:
        """Whether the two differ in nothing but their boxes' bounds, as those of two copies of an environment may."""
        return self == other or list(map(_unbounded, self)) == list(map(_unbounded, other))

    @classmethod
    def build(cls, description: Mapping[str, Any], most: int = MAX_ELEMENTS) -> "Spaces":
        return cls(*(build_space(description.get(role), most) for role in cls._fields))


def describe_space(space: object, role: str) -> dict[str, Any]:
    """Return `space` as plain data, or raise `SpaceError`. `role` is "observation" or "action", for the message."""
    if unsupported := _unsupported(space, ()):
        keys, part = unsupported[0]
        raise SpaceError(
            f"the space of the {spell(role, keys)} is {brief(part)}, but it must have a fixed size: a Box, Discrete, "
            f"MultiDiscrete or MultiBinary, or a Dict or Tuple of those. {_advice(space, role, unsupported)}"
        )
    assert isinstance(space, spaces.Space)
    if not 0 < (size := elements(space)) <= MAX_ELEMENTS:
        raise SpaceError(f"the {role} space has {size:,} numbers, but it must have 1 to {MAX_ELEMENTS:,}.")
    return _describe(space)


def build_space(description: object, most: int = MAX_ELEMENTS) -> spaces.Space[Any]:
    """Build a space from an untrusted description. Refuse one with more than `most` elements."""
    if not elements(space := _Builder(most).build(description, 0)):
        raise SpaceError(f"{brief(description)} is not a valid space: it is empty")
    return space


def elements(space: spaces.Space[Any]) -> int:
    """Count the numbers in one value of the space."""
    return sum(math.prod(leaf.shape) for leaf in leaves(space))


def _unbounded(space: spaces.Space[Any]) -> dict[str, Any]:
    return {
        leaf.path: (leaf.shape, leaf.dtype) if isinstance(leaf.space, spaces.Box) else leaf.space
        for leaf in leaves(space)
    }


def _unsupported(space: object, keys: Keys) -> list[tuple[Keys, object]]:
    if (parts := children(space)) is None:
        return [] if isinstance(space, _LEAVES) and 0 not in space.shape else [(keys, space)]  # type: ignore[operator]
    if not all(isinstance(key, str) or type(key) is int for key in parts):
        raise SpaceError(f"a Dict space has the keys {brief(list(parts))}, but each must be text or a whole number.")
    return [found for key, part in parts.items() for found in _unsupported(part, (*keys, key))]


def _advice(space: object, role: str, unsupported: list[tuple[Keys, object]]) -> str:
    bad = {keys[0] for keys, _ in unsupported if keys}
    if role == "observation" and (kept := [key for key in children(space) or () if key not in bad]):
        wrappers = f'[{{id: "gymnasium.wrappers:FilterObservation", kwargs: {{filter_keys: {json.dumps(kept)}}}}}]'
        override = shlex.quote(f"env.wrappers={wrappers}")
        return f"To leave that part out, add this to the command, or the same to the config:\n    {override}"
    return f"Encode it, or pad it to a fixed size, with a gymnasium.{role.title()}Wrapper in env.wrappers."


def _describe(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        pairs = [(key, _describe(part)) for key, part in space.spaces.items()]
        return {"type": "dict", "spaces": dict(pairs) if all(type(key) is str for key in space.spaces) else pairs}
    if isinstance(space, spaces.Tuple):
        return {"type": "tuple", "spaces": [_describe(part) for part in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "multi_binary", "n": np.asarray(space.n).tolist()}
    dtype = {"dtype": str(space.dtype)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "multi_discrete", "nvec": space.nvec.tolist(), "start": _describe_bound(space.start), **dtype}
    if isinstance(space, spaces.Discrete):
        return {"type": "discrete", "n": int(space.n), "start": int(space.start), **dtype}
    assert isinstance(space, spaces.Box)
    bounds = {"low": _describe_bound(space.low), "high": _describe_bound(space.high)}
    return {"type": "box", **bounds, "shape": list(space.shape), **dtype}


def _describe_bound(bound: NDArray[Any]) -> Any:
    """Compress a Box's bound to one number, or to nested lists that broadcast, such as one value per channel."""
    for axis in range(bound.ndim):
        first = bound.take([0], axis)
        bound = first if (bound == first).all() else bound
    return bound.item() if bound.size == 1 else bound.tolist()


class _Builder:
    """Builds a space, counting its elements and parts before it allocates them."""

    def __init__(self, most: int) -> None:
        self._most, self._elements, self._parts = most, 0, 0

    def build(self, description: object, depth: int) -> spaces.Space[Any]:
        self._parts += 1
        if depth > _MAX_DEPTH or self._parts > _MAX_PARTS:
            raise SpaceError(f"a space may have {_MAX_PARTS:,} parts at most, nested {_MAX_DEPTH} deep at most")
        if not isinstance(description, Mapping) or not isinstance(kind := description.get("type"), str):
            raise SpaceError(f"{brief(description)} is not a space such as {{type: discrete, n: 2}}")
        if kind not in _KEYS:
            raise SpaceError(f"{brief(kind)} is not a type of space. {suggest(kind[:100], _KEYS)}")
        if unknown := description.keys() - _KEYS[kind]:
            key = unknown.pop()
            raise SpaceError(f"a {kind} space has no key {brief(key)}. {suggest(str(key)[:100], _KEYS[kind])}")
        try:
            return self._nested(description, depth + 1) if "spaces" in _KEYS[kind] else self._leaf(description)
        except SpaceError:
            raise
        except KeyError as error:
            raise SpaceError(f"a {kind} space needs the key {error}") from None
        except (AssertionError, OverflowError, TypeError, ValueError) as error:
            raise SpaceError(f"{brief(description)} is not a valid space: {str(error)[:200]}") from None

    def _nested(self, description: Mapping[str, Any], depth: int) -> spaces.Space[Any]:
        parts = description["spaces"]
        if description["type"] == "tuple":
            return spaces.Tuple([self.build(part, depth) for part in parts])
        if not all(isinstance(key, str) or type(key) is int for key in dict(parts)):
            raise ValueError("each key must be text or a whole number")
        return spaces.Dict([(key, self.build(part, depth)) for key, part in dict(parts).items()])  # Pairs keep order.

    def _leaf(self, description: Mapping[str, Any]) -> spaces.Space[Any]:
        if description["type"] == "box":
            return _box(description, self._count(description["shape"]))
        if description["type"] == "multi_binary":
            self._count(description["n"])
            return spaces.MultiBinary(description["n"])
        dtype = _dtype(description.get("dtype", "int64"))
        count = np.asarray(description["n" if description["type"] == "discrete" else "nvec"], object)
        shape = self._count(count.shape)
        if not all(type(n) is int for n in count.flat) or sum(count.flat) > MAX_ELEMENTS:
            raise ValueError(f"its sizes must be whole numbers, {MAX_ELEMENTS:,} at most in all")
        if description["type"] == "discrete":
            return spaces.Discrete(description["n"], start=description.get("start", 0), dtype=dtype.type)
        return spaces.MultiDiscrete(count.astype(dtype), dtype, start=_fill(description.get("start", 0), shape, dtype))

    def _count(self, shape: Any) -> tuple[int, ...]:
        sizes = tuple(shape) if isinstance(shape, list | tuple) else (shape,)
        whole = all(type(size) is int and size > 0 for size in sizes)
        self._elements += math.prod(sizes) if whole else 0
        if not whole or self._elements > self._most:
            raise ValueError(f"its shape must be whole numbers, for 1 to {self._most:,} elements in all")
        return sizes


def _box(description: Mapping[str, Any], shape: tuple[int, ...]) -> spaces.Box:
    dtype = _dtype(description.get("dtype", "float32"))
    if dtype.kind == "f":
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    bounds = (_fill(description.get(key, widest), shape, dtype) for key, widest in (("low", low), ("high", high)))
    return spaces.Box(next(bounds), next(bounds), dtype=dtype.type)


def _fill(values: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.broadcast_to(np.asarray(values, dtype), shape).copy()


def _dtype(name: object) -> np.dtype[Any]:
    known = ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "float16", "float32", "float64"]
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"{brief(name)} is not a dtype. {suggest(brief(name), known)}")
    return np.dtype(str(name))
