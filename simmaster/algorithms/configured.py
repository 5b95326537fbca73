"""`Configured`: how an algorithm's annotated class attributes become keys of `algorithm:`."""

import inspect
from typing import Any, ClassVar, Generic, TypeVar, get_args, get_origin, get_type_hints

from torch import Tensor, nn

from simmaster.config.algorithms import GradientConfig, extend_keys
from simmaster.config.values import Schedule, value_at

_Keys = TypeVar("_Keys", bound=GradientConfig)
# Python adds the last three to a class, and from 3.14 computes its annotations by a function.
_NOT_IN_AN_UPDATE = {"_keys", "policy_defaults", "__dict__", "__weakref__", "__annotate_func__"}


class Configured(nn.Module, Generic[_Keys]):
    """A module that has each of its keys as an attribute. One with a schedule has its value for the current update."""

    _keys: ClassVar[type[GradientConfig]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_keys" not in vars(cls):  # The shipped keys lie in `config`, to be checked before torch is imported.
            bases = tuple(dict.fromkeys(base._keys for base in cls.__bases__ if issubclass(base, Configured)))
            cls._keys = extend_keys(bases, cls.__name__, _declared_keys(cls), vars(cls))

    def __init__(self, settings: _Keys) -> None:
        super().__init__()
        self._settings = settings
        vars(self).update({key: value_at(value, 0) for key, value in settings})

    @property
    def _scheduled_keys(self) -> list[str]:
        return [key for key, value in self._settings if isinstance(value, Schedule)]

    def _advance_to(self, steps: int) -> None:
        vars(self).update({key: value_at(getattr(self._settings, key), steps) for key in self._scheduled_keys})


def is_unchanged(algorithm: Configured[Any], shipped: type) -> bool:
    """Return whether an algorithm is the shipped one, or a subclass that changes only defaults."""
    if not isinstance(algorithm, shipped):
        return False
    added = [item for kind in type(algorithm).__mro__ if kind not in shipped.__mro__ for item in vars(kind).items()]
    code = {name for name, value in added if callable(value) or hasattr(value, "__get__")}
    return code <= _NOT_IN_AN_UPDATE


def _declared_keys(kind: type[Configured[Any]]) -> dict[str, Any]:
    """Return the config keys that a class annotates, skipping private names, class variables, modules and tensors."""
    family = next(base for base in kind.__mro__ if Configured in base.__bases__)
    flags = [name for name, hint in inspect.get_annotations(family).items() if _is_class_variable(hint)]
    alone = type("_", (), {"__annotations__": inspect.get_annotations(kind), "__module__": kind.__module__})
    keys = {}
    for name, hint in get_type_hints(alone, include_extras=True).items():
        is_state = any(
            isinstance(part, type) and issubclass(part, nn.Module | Tensor) for part in (hint, *get_args(hint))
        )
        if name[0] != "_" and name not in flags and not _is_class_variable(hint) and not is_state:
            if name in ("name", "training") or hasattr(family, name):
                raise TypeError(f"{kind.__name__} cannot have the key {name!r}, which every algorithm uses already")
            keys[name] = hint
    return keys


def _is_class_variable(hint: object) -> bool:
    origin: object = get_origin(hint)
    return origin is ClassVar
