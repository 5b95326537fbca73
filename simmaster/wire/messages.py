"""The batched form: what built-in simulators and the master say to each other.

    simulator                            master
    DEALER ── Hello ───────────────────▶ ROUTER
    DEALER ◀─ Welcome or Refusal ─────── ROUTER
    PUSH   ── States of one group ─────▶ PULL      a group has one request outstanding at most
    DEALER ◀─ Actions for that group ─── ROUTER
    PUSH   ── Pulse ───────────────────▶ PULL      between the environments of a slow group

Each message is a map of its fields, plus `kind` and `version`. Unknown fields are ignored.
"""

from dataclasses import dataclass, field
from typing import Any, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.wire.codec import WireError, dumps
from simmaster.wire.layout import Arrays

VERSION = 1
PULSE_SECONDS = 0.25
MAX_REWARD = 1e12
"""The limit on a reward's size, so that returns and their squares stay within float32."""

# The bits of `States.flags`.
FIRST = 1
TERMINATED = 2
TRUNCATED = 4
ENDED = TERMINATED | TRUNCATED


@dataclass
class Hello:
    """A simulator introduces itself. Its name is its DEALER's identity."""

    incarnation: int
    """Differs each time a simulator of this name starts."""
    groups: list[list[int]]
    """The numbers of the environments in each group."""
    spaces: dict[str, Any]


@dataclass
class Welcome:
    """The master admits a simulator."""

    run: str
    incarnation: int
    params: dict[str, Any] = field(default_factory=dict)
    """The options for each reset, if the run has set any."""


@dataclass
class Refusal:
    """The master dropped a message, and says why."""

    error: str


@dataclass
class Pulse:
    """The simulator is making progress, although it has nothing to send yet."""

    simulator: bytes
    run: str
    incarnation: int


@dataclass
class States(Pulse):
    """One step of one group, a row for each client.

    An environment that ended has been reset already if its row is `FIRST` too. If not, the row's next action
    is ignored, and its next state begins the episode.
    """

    group: int
    sequence: int
    """0 for the group's first message, then one more each time."""
    observation: Arrays
    reward: NDArray[np.float32]
    flags: NDArray[np.uint8]
    final_observation: Arrays = field(default_factory=dict)
    """A row for each client that ended, in order."""
    episodes: list[list[Any]] = field(default_factory=list)
    """[row, return, length] for each whole game that ended, before any reward clipping. A fourth element, if
    there is one, maps names to the numbers in its last info."""
    action_mask: NDArray[np.bool_] = field(default_factory=lambda: np.ones(0, bool))
    """A row of flags for each client; or empty, if every action is legal."""
    info: Arrays = field(default_factory=dict)
    """By key, float32 rows of chosen entries from the infos that came with the rewards."""
    seconds: float = 0.0
    """How long the step took."""


@dataclass
class Actions:
    """The answer to the `States` with the same incarnation, group and sequence."""

    incarnation: int
    group: int
    sequence: int
    action: Arrays
    params: dict[str, Any] = field(default_factory=dict)
    """New options for every reset in the simulator from now on. Empty if they have not changed."""


Message = Hello | Welcome | Refusal | Pulse | States | Actions

_RARE = ("action_mask", "info", "params")  # Left out when empty.
_KINDS = {kind.__name__.lower(): kind for kind in (Hello, Welcome, Refusal, Pulse, States, Actions)}
_FIELD_TYPES = {
    kind: {name: get_origin(hint) or hint for name, hint in get_type_hints(kind).items()} for kind in _KINDS.values()
}


def encode(message: Message) -> bytes:
    """The bytes to send."""
    fields = {name: value for name, value in vars(message).items() if name not in _RARE or len(value)}
    return dumps({"kind": type(message).__name__.lower(), "version": VERSION, **fields})


def refusal_in(reply: object) -> str | None:
    """The error, if a decoded reply is a `Refusal` and not an action."""
    match reply:
        case {"kind": str("refusal"), "error": str(error)}:
            return error
    return None


def parse(value: object) -> Message:
    """The message that a decoded value stands for. Fields get their types checked here, and their contents later."""
    if type(value) is not dict:
        raise WireError(f"the message is {brief(value)}, which is none of the protocol's forms")
    version, name = value.get("version"), value.get("kind")
    if type(version) is not int or version != VERSION:
        raise WireError(f"the message has protocol version {brief(version)}, but this side speaks version {VERSION}")
    if type(name) is not str or name not in _KINDS:
        raise WireError(f"the message has the unknown kind {brief(name)}")
    types = _FIELD_TYPES[_KINDS[name]]
    given = {key: item for key, item in value.items() if key in types}
    for key, item in given.items():
        if type(item) is not types[key]:
            raise WireError(f"{key!r} in a {name} message is {brief(item)}, not of type {types[key].__name__}")
    try:
        message: Message = _KINDS[name](**given)
    except TypeError:
        missing = next(key for key in types if key not in given)
        raise WireError(f"a {name} message lacks the field {missing!r}") from None
    return message
