"""Redacting passwords and tokens from saved configs and error messages, and expanding `${env:NAME}`."""

import os
import re
from collections.abc import Callable
from typing import Any, Self

from simmaster.errors import ConfigError, keep_secret

NOT_SAVED = "<not saved: a secret>"
"""What a saved config holds in place of a secret."""
VARIABLE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")

_SHORTEST_HIDDEN_VARIABLE = 12  # A shorter value under an ordinary key is a setting, and may be any common word.
_SECRET_KEY = re.compile(
    r"^token$|(password|passwd|passphrase|secret|credential|authorization)s?$"
    r"|(api|access|secret|private|licen[cs]e)keys?$|(api|access|auth|bearer|refresh|secret|session|hf|github|wandb)tokens?$"
)


class Expanded(str):
    """A string with each `${env:NAME}` expanded. `written` holds the original, which is what gets saved."""

    written: str

    def __new__(cls, written: str) -> Self:
        text = super().__new__(cls, VARIABLE.sub(lambda match: os.environ[match[1]], written))
        text.written = written
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as plain text, so that another process never reads a variable of its own."""
        return str, (str.__str__(self),)


def is_secret_key(key: object) -> bool:
    """Whether a key is named like a secret, in any case and with any separators: `api_key`, `dbPassword`."""
    return isinstance(key, str) and bool(_SECRET_KEY.search(re.sub(r"[\W_]", "", key[-100:].lower())))


def expand_variables(tree: Any, above: tuple[str, ...] = ()) -> Any:

    def expand(text: str, key: tuple[object, ...]) -> str:
        if isinstance(text, Expanded) or not VARIABLE.search(text):
            return text
        try:
            return Expanded(text)
        except KeyError as error:
            raise ConfigError(
                f"{'.'.join(map(str, key))} needs the environment variable {error.args[0]}, which is not set."
            ) from None

    return map_text(tree, expand, above)


def variables_in(tree: Any) -> list[tuple[tuple[str, ...], str]]:
    """List the key and text of each value with a `${env:NAME}`."""
    found = []
    map_text(tree, lambda text, key: found.append((tuple(map(str, key)), text)) if VARIABLE.search(text) else None)
    return found


def register_secrets(tree: Any) -> bool:
    """Register a config's secrets for redaction from error messages, and return whether it has any."""
    found = []

    def register(text: str, key: tuple[object, ...]) -> None:
        if text and any(map(is_secret_key, key)):
            keep_secret(str.__str__(text))
            found.append(text)
        elif isinstance(text, Expanded) and len(text) >= _SHORTEST_HIDDEN_VARIABLE:
            keep_secret(str.__str__(text), text.written)

    map_text(tree, register)
    return bool(found)


def as_saved(tree: Any) -> Any:
    """Copy a config for saving, with each `${env:NAME}` unexpanded and a placeholder for each literal secret."""

    def hide(text: str, key: tuple[object, ...]) -> str:
        if isinstance(text, Expanded):
            return text.written
        return NOT_SAVED if text and any(map(is_secret_key, key)) else text

    return map_text(tree, hide)


def without_secrets(tree: Any) -> Any:
    """Copy a config's tree with a placeholder for each secret, so that configs can be compared without them."""
    return map_text(tree, lambda text, key: NOT_SAVED if any(map(is_secret_key, key)) else text)


def map_text(value: Any, change: Callable[[str, tuple[object, ...]], Any], key: tuple[object, ...] = ()) -> Any:
    """Copy nested dicts and lists, replacing each string with `change(string, tuple of keys that lead to it)`."""
    if type(value) is dict:
        return {name: map_text(item, change, (*key, name)) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_text(item, change, (*key, index)) for index, item in enumerate(value))
    return change(value, key) if isinstance(value, str) else value
