"""What `simmaster simulate` and a master say to each other, over a DEALER of its own.

    lender ── Offer ─▶ master ── Terms or Refusal ─▶ lender
    lender ── Lend ──▶ master ── Lease ────────────▶ lender     then its simulators say hello as any do
    lender ── Call ──▶ master ── Answer ───────────▶ lender     twice a second
    lender ── Leave ─▶ master

They are encoded as `messages` are.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from simmaster.wire import messages


@dataclass
class Offer:
    """Is there a master?"""

    release: str
    """The lender's version of simmaster."""
    processes: int


@dataclass
class Terms:
    """There is, and this is what it wants simulated."""

    run: str
    experiment: dict[str, Any]
    clients: int
    turn: int
    """The processes offered before. Lenders that come at once go by it, so that they choose different ranks."""


@dataclass
class Lend:
    """The lender will run this many environments."""

    environments: int


@dataclass
class Lease:
    """Their numbers, which no others have or will have."""

    first: int
    stride: int


@dataclass
class Call:
    """What has the master heard of these simulators?"""

    simulators: list[str]
    ended: dict[str, int]
    """The incarnation of each that the lender has stopped since its last call."""


class SimulatorStatus(NamedTuple):
    """Of the latest simulator of some name to say hello."""

    incarnation: int
    steps: int
    lost: str | None = None
    """Why the master has given up on it."""
    episodes: int = 0


@dataclass
class Answer:
    """A `SimulatorStatus` for each that it knows, by name."""

    simulators: dict[str, Any]


@dataclass
class Leave:
    """These simulators have gone for good."""

    simulators: list[str]
    cause: str
    """Empty unless something is wrong."""


Request = Offer | Lend | Call | Leave
Reply = Terms | Lease | Answer | messages.Refusal
REQUESTS: dict[str, type[Request]] = messages.by_kind(Request)
REPLIES: dict[str, type[Reply]] = messages.by_kind(Reply)
