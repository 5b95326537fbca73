"""Checking that the user's classes and functions accept the arguments that the config gives them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simmaster.errors import ConfigError, name_of, suggest


def check_keywords(function: Callable[..., Any], kwargs: Mapping[str, Any], key: str) -> None:
    """Raise a `ConfigError` if `function` does not accept one of `kwargs`. `key` names their config section."""
    if (parameters := _parameters(function)) is None or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return
    if unknown := kwargs.keys() - parameters.keys():
        name = unknown.pop()
        raise ConfigError(f"{key}.kwargs: {name_of(function)} takes no {name!r}. {suggest(name, parameters)}".strip())


def check_call(
    function: Callable[..., Any], arguments: Sequence[str], kwargs: Mapping[str, Any], key: str, hint: str = ""
) -> None:
    """Raise a `ConfigError` unless `function` can be called with these positional and keyword arguments."""
    check_keywords(function, kwargs, key)
    try:
        if _parameters(function) is not None:
            inspect.signature(function).bind(*arguments, **kwargs)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{name}=…" for name in kwargs)])
        raise ConfigError(f"{key}: {name_of(function)}({call}) cannot be called: {error}.{hint}") from None


def names_parameter(function: Callable[..., Any], name: str) -> bool:
    """Whether a function has a parameter of that name. `**kwargs` does not count."""
    return name in (_parameters(function) or ())


def takes(function: Callable[..., Any], argument: str) -> bool:
    """Whether `function` accepts a keyword argument named `argument`. True if it has no readable signature."""
    try:
        inspect.signature(function).bind_partial(**{argument: None})
    except TypeError:
        return False
    except ValueError:  # Native code may have no signature to read.
        pass
    return True


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Native code may have no signature to read.
        return None
