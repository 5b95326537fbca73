"""Whether the user's callables take what they will be given."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simmaster.errors import ConfigError, name_of, suggest


def check_keywords(function: Callable[..., Any], kwargs: Mapping[str, Any], key: str) -> None:
    """Refuse an argument that `function` does not have. `key` is the section that holds the `kwargs`."""
    if (parameters := _parameters(function)) is None or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return
    for name in kwargs.keys() - parameters.keys():
        raise ConfigError(f"{key}.kwargs: {name_of(function)} takes no {name!r}. {suggest(name, parameters)}".strip())


def check_call(
    function: Callable[..., Any], arguments: Sequence[str], kwargs: Mapping[str, Any], key: str, hint: str = ""
) -> None:
    """Refuse a call with these positional `arguments` that could not be made."""
    check_keywords(function, kwargs, key)
    try:
        if _parameters(function) is not None:
            inspect.signature(function).bind(*arguments, **kwargs)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{name}=…" for name in kwargs)])
        raise ConfigError(f"{key}: {name_of(function)}({call}) cannot be called: {error}.{hint}") from None


def names_parameter(function: Callable[..., Any], name: str) -> bool:
    """Whether it has a parameter of that name. `**kwargs` does not count."""
    return name in (_parameters(function) or ())


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # Native code may have no signature to read.
        return None
