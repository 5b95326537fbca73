"""`Returns` and `Parameters`: the messages between a finite-difference worker and its master.

    PUSH   ── Returns ────▶ PULL      one is outstanding at most, and the worker plays on meanwhile
    DEALER ◀─ Parameters ── ROUTER
    PUSH   ── Pulse ──────▶ PULL

They follow an ordinary simulator's `Hello`, and are encoded like those in `wire.messages`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.wire import messages

UNPERTURBED = -1


class Return(NamedTuple):
    """One episode's result. On the wire it is a list."""

    environment: int
    epoch: int
    tag: int
    """The `tag_of` the θ that was perturbed."""
    noise: int
    """The key from which ε is rebuilt, or `UNPERTURBED`."""
    reward: float
    entropy: float  # The mean over its steps.
    length: int
    info: dict[str, float]


@dataclass
class Returns(messages.Pulse):
    """A worker's results since its last message. Its first `Returns` is empty, and only asks for the weights."""

    experiment: int
    """The `Parameters.experiment` that it last got. At first that may be an earlier master's."""
    edition: int
    """The `Parameters.edition` that it has, or -1."""
    returns: list[Any]
    steps: int
    seconds: float
    masked: bool
    """Whether any info has held an action mask."""
    moments: dict[str, Any]
    """For each normaliser, the count, mean and variance of a sample of the observations."""
    probes: dict[str, Any]
    """Observations for ζ."""


@dataclass
class Parameters:
    """The master's reply to `Returns`: the latest weights, unless the worker has them, and the steps left to play."""

    incarnation: int
    experiment: int
    noise_checksum: int
    edition: int
    """The number of updates. An update that takes no step changes the statistics, but not the epoch."""
    epoch: int
    theta: NDArray[np.float32]
    """Empty if the worker has it already, and then so is `shared`."""
    shared: dict[str, Any]
    steps_left: int
    has_probes: bool
    """ζ is full, so only unperturbed episodes should add to it."""
    params: dict[str, Any] = field(default_factory=dict)


Reply = messages.Welcome | messages.Refusal | Parameters
REPLIES: dict[str, type[Reply]] = messages.by_kind(Reply)
