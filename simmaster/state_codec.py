"""Serialising the `state_dict()` of user objects (environments, wrappers, callbacks, master) to bytes, without pickle.

The bytes are msgpack, with extension types for the values that it lacks, so that each comes back with its type.
"""

import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from simmaster.errors import FatalError, brief, explain

_CONTAINERS: list[type] = [tuple, set, frozenset, OrderedDict, Counter]  # Each one's code is its place.
_DEQUE, _DEFAULT_DICT, _LARGE_INT, _ARRAY, _SCALAR, _TENSOR = range(16, 22)
_DEFAULTS: list[Any] = [None, int, float, list, dict, set]


def has_state(holder: object) -> bool:
    """Whether an object's class has `state_dict` and `load_state_dict`. Forwarded attributes do not count."""
    return all(callable(getattr(type(holder), name, None)) for name in ("state_dict", "load_state_dict"))


def save_states(holders: Iterable[Any]) -> bytes:
    """Serialise the objects' `state_dict()`s together. One that fails, or is not plain data, is a `FatalError`."""
    states = {}
    for name, holder in _named(holders):
        try:
            states[name] = pack(holder.state_dict())
        except Exception as error:
            raise FatalError(f"{type(holder).__name__}.state_dict() cannot be saved: {explain(error)}") from error
    return pack(states)


def load_states(holders: Sequence[Any], data: bytes) -> None:
    """Restore each object's state from the output of `save_states`, skipping objects that have none there."""
    states = unpack(data)
    for name, holder in _named(holders):
        try:
            if name in states:
                holder.load_state_dict(unpack(states[name]))
        except Exception as error:
            raise FatalError(f"{type(holder).__name__}.load_state_dict() failed:\n{explain(error)}") from error


def _named(holders: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object with a key such as `MyWrapper.1`, which adding objects of other classes does not change."""
    seen: list[str] = []
    for holder in holders:
        seen.append(name := type(holder).__name__)
        yield f"{name}.{seen.count(name)}", holder


def pack(value: Any) -> bytes:
    """Serialise plain data, arrays and tensors. Anything else is a `FatalError`."""
    return bytes(msgpack.packb(value, default=_extension, strict_types=True))


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False)


def _extension(value: Any) -> Any:
    if type(value) in _CONTAINERS:
        items = dict(value) if isinstance(value, dict) else list(value)
        return msgpack.ExtType(_CONTAINERS.index(type(value)), pack(items))
    if type(value) is deque:
        return msgpack.ExtType(_DEQUE, pack([list(value), value.maxlen]))
    if type(value) is defaultdict and value.default_factory in _DEFAULTS:
        return msgpack.ExtType(_DEFAULT_DICT, pack([_DEFAULTS.index(value.default_factory), dict(value)]))
    if type(value) is int:  # Beyond 64 bits, as in the state of NumPy's generators.
        return msgpack.ExtType(_LARGE_INT, hex(value).encode())
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value, allow_pickle=False)
        return msgpack.ExtType(_ARRAY if isinstance(value, np.ndarray) else _SCALAR, file.getvalue())
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        import safetensors.torch

        return msgpack.ExtType(_TENSOR, safetensors.torch.save({"": value.detach().cpu().contiguous()}))
    raise FatalError(
        f"it holds {brief(value)}, a {type(value).__name__}. A state may hold only numbers, text, bytes, arrays "
        "and tensors, in Python's own kinds of list, tuple, set and dict."
        + (" For a generator, save its bit_generator.state." if isinstance(value, np.random.Generator) else "")
    )


def _from_extension(code: int, data: bytes) -> Any:
    if code == _LARGE_INT:
        return int(data, 16)
    if code in (_ARRAY, _SCALAR):
        array = np.load(io.BytesIO(data), allow_pickle=False)
        return array if code == _ARRAY else array[()]
    if code == _TENSOR:
        import safetensors.torch

        return safetensors.torch.load(data)[""]
    if code == _DEQUE:
        return deque(*unpack(data))
    if code == _DEFAULT_DICT:
        default, items = unpack(data)
        return defaultdict(_DEFAULTS[default], items)
    return _CONTAINERS[code](unpack(data))


def states_for(numbers: Iterable[int], saved: Mapping[int, bytes]) -> dict[int, bytes]:
    """Return a saved state for each environment number. A number missing from `saved` reuses another's state."""
    others = [saved[number] for number in sorted(saved)]
    return {number: saved.get(number) or others[number % len(others)] for number in numbers} if saved else {}
