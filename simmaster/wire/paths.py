"""Paths: the names of the arrays in a nested observation or action.

A path is a JSON pointer, so `value["arm"]["angle"]` is at "/arm/angle". An index or a whole-number
key has a `#` in front: `value[0]` is at "/#0". A value that is not nested is at `ROOT`.
"""

from collections.abc import Iterable

Keys = tuple[str | int, ...]
ROOT = ""


def to_path(keys: Iterable[str | int]) -> str:
    """The path that these keys lead to."""
    return "".join(
        "/" + (key.replace("~", "~0").replace("/", "~1").replace("#", "~2") if isinstance(key, str) else f"#{key}")
        for key in keys
    )


def to_keys(path: str) -> Keys:
    """The inverse of `to_path`."""
    return tuple(
        int(part[1:]) if part[:1] == "#" else part.replace("~2", "#").replace("~1", "/").replace("~0", "~")
        for part in path.split("/")[1:]
    )


def spell(role: str, keys: Keys) -> str:
    """As a user would index it: observation['arm'][0]."""
    return role + "".join(f"[{key!r}]" for key in keys)
