"""The messages between a remote host (`simmaster simulate`) and a master, which go by a DEALER of their own.

    host ── Offer ─▶ master ── Terms or Refusal ─▶ host
    host ── Lend ──▶ master ── Lease ────────────▶ host     then its simulators say hello as any do
    host ── Call ──▶ master ── Answer ───────────▶ host     twice a second
    host ── Leave ─▶ master

They are encoded as `messages` are.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from simmaster.wire import messages


@dataclass
class Offer:
    """A remote host asks for the master's experiment."""

    release: str
    """The host's version of simmaster."""
    processes: int


@dataclass
class Terms:
    """The master answers an offer with what it wants simulated."""

    run: str
    experiment: dict[str, Any]
    clients: int
    turn: int
    """The number of processes offered before, by which hosts that come at once choose different ranks."""


@dataclass
class Lend:
    """The host will run this many environments."""

    environments: int


@dataclass
class Lease:
    """The master gives a host's environments numbers that no others have or will have."""

    first: int
    stride: int


@dataclass
class Call:
    """The host asks for the status of these simulators."""

    simulators: list[str]
    ended: dict[str, int]
    """The incarnation of each simulator that the host has stopped since its last call."""


class SimulatorStatus(NamedTuple):
    """What the master knows of the latest simulator of some name."""

    incarnation: int
    steps: int
    lost: str | None = None
    """Why the master has dropped it, if it has."""
    episodes: int = 0


@dataclass
class Answer:
    """The master answers a call with a `SimulatorStatus` for each simulator that it knows, by name."""

    simulators: dict[str, Any]


@dataclass
class Leave:
    """The host has stopped these simulators for good."""

    simulators: list[str]
    cause: str
    """What went wrong, or empty."""


Request = Offer | Lend | Call | Leave
Reply = Terms | Lease | Answer | messages.Refusal
REQUESTS: dict[str, type[Request]] = messages.by_kind(Request)
REPLIES: dict[str, type[Reply]] = messages.by_kind(Reply)
