"""The control messages by which another machine (`simmaster simulate`) joins, polls and leaves a master's run.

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
    """A remote host's opening message, which asks the master what to simulate."""

    release: str
    """The host's version of simmaster."""
    processes: int


@dataclass
class Terms:
    """The master's reply to an `Offer`, which describes the environments to simulate."""

    run: str
    experiment: dict[str, Any]
    clients: int
    turn: int
    """The number of processes offered before, by which hosts that come at once choose different ranks."""


@dataclass
class Lend:
    """The host tells the master how many environments it will run."""

    environments: int


@dataclass
class Lease:
    """The master's reply to `Lend`: unique numbers for the host's environments, from `first`, `stride` apart."""

    first: int
    stride: int


@dataclass
class Call:
    """The host asks for the status of these simulators."""

    simulators: list[str]
    ended: dict[str, int]
    """The incarnation of each simulator that the host has stopped since its last call."""


class SimulatorStatus(NamedTuple):
    """A simulator's progress since it was last started, as the master has seen it."""

    incarnation: int
    steps: int
    lost: str | None = None
    """Why the master has dropped it, if it has."""
    episodes: int = 0


@dataclass
class Answer:
    """The master's reply to a `Call`: a `SimulatorStatus` for each simulator that it knows, by name."""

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
