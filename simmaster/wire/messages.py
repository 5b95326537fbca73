"""The batched protocol between built-in simulators and the master: `Hello`, `States`, `Actions` and the rest.

    simulator                            master
    DEALER ── Hello ───────────────────▶ ROUTER
    DEALER ◀─ Welcome or Refusal ─────── ROUTER
    PUSH   ── States of one group ─────▶ PULL      a group has one request outstanding at most
    DEALER ◀─ Actions for that group ─── ROUTER
    PUSH   ── Pulse ───────────────────▶ PULL      between the environments of a slow group
    PUSH   ── Saved ───────────────────▶ PULL      only for environments that have a `state_dict`
    PUSH   ── Diverged ────────────────▶ PULL      only in a deterministic run

For environments with several agents, `Games` takes the place of `States`.

Each message is a map of its fields, plus `kind` and `version`. Unknown fields are ignored.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.spaces.layout import Arrays
from simmaster.wire.codec import COMPRESS_ABOVE_BYTES, WireError, compressed, dumps

VERSION = 1
PULSE_SECONDS = 0.25
MAX_REWARD = 1e12
"""The limit on a reward's size, so that returns and their squares stay within float32."""

# The bits of `Rows.flags`.
FIRST = 1
TERMINATED = 2
TRUNCATED = 4
ENDED = TERMINATED | TRUNCATED

NO_MASK = np.ones(0, bool)
"""The `Rows.action_mask` that allows every action."""


@dataclass
class Hello:
    """A simulator's opening message, with its environments and spaces. Its name is its DEALER's identity."""

    incarnation: int
    """A number that differs each time a simulator of this name starts."""
    groups: list[list[int]]
    """The numbers of the environments in each group."""
    spaces: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, Any] = field(default_factory=dict)
    """For environments with several agents, in place of `spaces`: each role's spaces, by name."""


@dataclass
class Welcome:
    """The master's reply that accepts a simulator's `Hello`."""

    run: str
    incarnation: int
    params: dict[str, Any] = field(default_factory=dict)
    """The options for each reset, if the run has set any."""
    saved: dict[int, bytes] = field(default_factory=dict)
    """Each environment's state to restore before its first reset."""
    tapes: dict[int, list[Any]] = field(default_factory=dict)
    """While a deterministic run is exact, each environment's `Tape`."""


@dataclass
class Refusal:
    """The master dropped a message, and says why."""

    error: str


@dataclass
class Pulse:
    """A heartbeat: the simulator is making progress, although it has nothing to send yet."""

    simulator: bytes
    run: str
    incarnation: int


@dataclass
class Saved(Pulse):
    """The latest `state_dict()` of some environments, for checkpoints and for restarting the simulator."""

    saved: dict[int, bytes]
    """Each environment's state, which the master never looks inside."""


@dataclass
class Diverged(Pulse):
    """The simulator could not replay its tapes, and its environments begin new episodes."""

    cause: str


@dataclass
class Report(Pulse):
    """The base of `States` and `Games`: one step of a group of environments that step together."""

    group: int
    sequence: int
    """0 for the group's first message, then one more each time."""
    episodes: list[list[Any]] = field(default_factory=list, kw_only=True)
    """The episodes that ended, with their returns before any reward clipping. A lost life is not one."""
    seconds: float = field(default=0.0, kw_only=True)
    """How long the step took."""
    bookmarks: dict[int, bytes] = field(default_factory=dict, kw_only=True)
    """In a deterministic run, by environment, a point from which its `Tape` begins anew."""
    returns_so_far: bytes = field(default=b"", kw_only=True)
    """In a deterministic run, each environment's return so far as a float64, to check a replay against."""


@dataclass
class Rows:
    """The observations, rewards and flags of some clients with equal spaces, one row each.

    A row flagged both `ENDED` and `FIRST` already holds the next episode's first observation. A row flagged only
    `ENDED` gets no action, and the client's next row begins an episode.
    """

    observation: Arrays
    reward: NDArray[np.float32]
    flags: NDArray[np.uint8]
    final_observation: Arrays = field(default_factory=dict)
    """A row for each client that ended, in order."""
    action_mask: NDArray[np.bool_] = field(default_factory=lambda: NO_MASK)
    """A row of flags for each client; or empty, if every action is legal."""
    info: Arrays = field(default_factory=dict)
    """Float32 rows for each chosen entry of the infos that came with the rewards."""


@dataclass
class States(Rows, Report):
    """One step of a single-agent group, a row per environment. An episode is [row, return, length, optional info]."""


@dataclass(kw_only=True)
class Seats(Rows):
    """The rows of one role (such as a policy). A seat is a client slot that an agent holds for one episode."""

    environment: NDArray[np.int64]
    """Each row's environment, by its place in the group."""
    seat: NDArray[np.int64]
    """Each row's place in its environment. Seats are numbered as they are first used, and each keeps its role."""
    game: NDArray[np.int64]
    """A random number that the agents of one game share."""


@dataclass
class Games(Report):
    """One step of a multi-agent group, with rows for the agents that must act or have ended.

    An episode is [environment, role, agent, return, length, info].
    """

    roles: dict[str, Any]
    """The fields of `Seats`, by role."""


@dataclass
class Actions:
    """The master's reply to the `States` or `Games` message with the same incarnation, group and sequence."""

    incarnation: int
    group: int
    sequence: int
    action: dict[str, Any]
    """The actions as `Arrays`; or for `Games`, such arrays by role, for the rows that must act."""
    params: dict[str, Any] = field(default_factory=dict)
    """New options for every reset in the simulator from now on. Empty if they have not changed."""


Message = Hello | Welcome | Refusal | Pulse | Saved | Diverged | States | Games | Actions
_Kind = TypeVar("_Kind")

_RARE = (
    "action_mask",
    "info",
    "params",
    "roles",
    "saved",
    "tapes",
    "bookmarks",
    "returns_so_far",
)  # Left out when empty.


def by_kind(union: object) -> dict[str, Any]:
    """Map each class in a union of message classes by its lowercase name, which is its `kind` on the wire."""
    return {kind.__name__.lower(): kind for kind in get_args(union)}


_KINDS: dict[str, type[Message]] = by_kind(Message)


def asking(flags: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return a boolean mask of the rows that need an action, given their `Rows.flags`."""
    waits: NDArray[np.bool_] = (flags & FIRST > 0) | (flags & ENDED == 0)
    return waits


def encode(message: object, compress_above: int = COMPRESS_ABOVE_BYTES) -> bytes:
    fields = {"kind": type(message).__name__.lower(), "version": VERSION, **vars(message)}
    for name in _RARE:
        if name in fields and not len(fields[name]):
            del fields[name]
    return compressed(dumps(fields, compress=False), compress_above)


def refusal_in(reply: object) -> str | None:
    """Return the error if a decoded reply is a `Refusal`, or None if it is an action."""
    match reply:
        case {"kind": str("refusal"), "error": str(error)}:
            return error
    return None


def parse(value: object) -> Message:
    """Convert a decoded dict to its message dataclass. The fields' types are checked, but not their contents."""
    return parse_as(_KINDS, value)


def parse_as(kinds: Mapping[str, type[_Kind]], value: object) -> _Kind:
    """Convert a decoded dict to the class in `kinds` that its `kind` field names, or raise a `WireError`."""
    if type(value) is not dict:
        raise WireError(f"the message is {brief(value)}, which is none of the protocol's forms")
    version, name = value.get("version"), value.get("kind")
    if version is None and name is None:
        raise WireError("the message is a map with no `kind`. A plain request is a list")
    if type(version) is not int or version != VERSION:
        raise WireError(f"the message has protocol version {brief(version)}, but this side speaks version {VERSION}")
    if type(name) is not str or name not in kinds:
        raise WireError(f"the message has the unknown kind {brief(name)}. Do both sides run the same algorithm?")
    return build(kinds[name], value)


def build(kind: type[_Kind], fields: object) -> _Kind:
    """Construct the dataclass `kind` from an untrusted dict. A missing or mistyped field is a `WireError`."""
    types = _field_types(cast(type, kind))
    if type(fields) is not dict:
        raise WireError(f"the {kind.__name__.lower()} are {brief(fields)}, not a map")
    given = fields.copy()
    for unknown in fields.keys() - types:
        del given[unknown]
    if list(map(type, given.values())) != list(map(types.get, given)):
        key, name = next(key for key in given if type(given[key]) is not types[key]), kind.__name__.lower()
        raise WireError(f"{key!r} in a {name} message is {brief(given[key])}, not of type {types[key].__name__}")
    try:
        return kind(**given)
    except TypeError:
        optional = {each.name for each in dataclasses.fields(kind) if _has_default(each)}  # type: ignore[arg-type]
        missing = next(key for key in types if key not in given and key not in optional)
        raise WireError(f"a {kind.__name__.lower()} message lacks the field {missing!r}") from None


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    origins = {name: get_origin(hint) or hint for name, hint in get_type_hints(kind).items()}
    # From NumPy 2.5, `NDArray` is a type alias, which is the origin of its own subscriptions.
    return {name: np.ndarray if origin is NDArray else origin for name, origin in origins.items()}


def _has_default(each: dataclasses.Field[Any]) -> bool:
    return each.default is not dataclasses.MISSING or each.default_factory is not dataclasses.MISSING
