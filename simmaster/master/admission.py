"""Checking a hello."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from simmaster.errors import brief
from simmaster.wire import messages
from simmaster.wire.codec import MAX_MESSAGE_BYTES, WireError
from simmaster.wire.layout import Layout
from simmaster.wire.masks import MaskLayout
from simmaster.wire.spaces import MAX_ELEMENTS, SpaceError, Spaces, elements

Expected = Spaces | Mapping[str, Spaces] | None
"""What a master's clients must fit: one pair of spaces, a pair for each role, or anything."""

_MOST_ROLES = 1024


@dataclass
class Admission:
    """A hello that has been checked."""

    incarnation: int
    spaces: Spaces | dict[str, Spaces]
    """By role, if its environments have several agents."""
    groups: list[dict[bytes, int]]
    """For each group, its clients' idents and their environments' numbers."""


def count_environments(hello: messages.Hello) -> int:
    """Over all its groups, which must be well formed."""
    groups = hello.groups
    if not groups or not all(type(g) is list and g and all(type(n) is int for n in g) for g in groups):
        raise WireError(f"the groups are {brief(groups)}, not lists of environment numbers")
    if len(set().union(*groups)) != (count := sum(map(len, groups))):
        raise WireError("the groups name an environment twice")
    return count


def read_spaces(hello: messages.Hello, clients: int, expected: Expected) -> Spaces | dict[str, Spaces]:
    """Refuse any but those `expected`."""
    if isinstance(expected, Spaces) and hello.roles:
        raise WireError("its environments have several agents, but this master's have one")
    if isinstance(expected, Mapping) and hello.roles.keys() != expected.keys():
        raise WireError(f"its roles are {brief(list(hello.roles))}, but this master's are {brief(list(expected))}")
    if len(hello.roles) > _MOST_ROLES or not all(type(r) is str and type(d) is dict for r, d in hello.roles.items()):
        raise WireError(f"the roles are {brief(hello.roles)}, not a map from up to {_MOST_ROLES:,} names to spaces")
    most = MAX_ELEMENTS // max(1, len(hello.roles))
    roles = {
        role: _build(description, clients, expected[role] if isinstance(expected, Mapping) else expected, most)
        for role, description in (hello.roles or {"": hello.spaces}).items()
    }
    return roles if hello.roles else roles[""]


def _build(description: dict[str, Any], clients: int, expected: Spaces | None, most: int) -> Spaces:
    try:  # Building a box allocates its bounds, so none may be larger than is expected.
        spaces = Spaces.build(description, most if expected is None else max(map(elements, expected)))
        MaskLayout(spaces)
    except SpaceError as error:
        if expected is None:
            raise WireError(str(error)) from None
        spaces = None
    if spaces is None or (expected is not None and spaces != expected):
        raise WireError(f"its spaces are {brief(description)}, but this master's are {tuple(expected or ())}")
    if clients * Layout(spaces.action, "action").row_bytes > MAX_MESSAGE_BYTES:
        raise WireError(f"its clients' actions would take more than {MAX_MESSAGE_BYTES:,} bytes")
    return spaces
