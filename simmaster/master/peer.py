"""The far end of one DEALER."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from simmaster.wire.layout import Arrays

Numbers = NDArray[np.int64]


class Peer(ABC):
    """A simulator, as the client table sees it: its clients, what it has asked, and what it is owed."""

    def __init__(self, name: bytes, clients: Numbers) -> None:
        self.name, self.clients = name, clients
        self.busy_seconds = 0.0
        """The time that it has spent stepping."""
        self.quiet_seconds: float | None = None
        """How long neither side has spoken. None if one has since the last count."""

    @property
    @abstractmethod
    def awaited(self) -> bool:
        """Whether the master is waiting for this simulator, rather than the other way round."""

    @abstractmethod
    def overlooked(self, seconds: float, patience: float) -> list[int]:
        """Its clients whose wait for an action has passed `patience` in the last `seconds`."""

    @abstractmethod
    def answer(self, group: int, rows: Numbers, action: Arrays) -> bytes | None:
        """Note the actions for some rows of a group. Gives the message to send once every row has one."""

    @abstractmethod
    def answer_one(self, group: int, row: int, action: object) -> bytes | None:
        """The same for one row, whose action is as its environment takes it."""

    def count_quiet(self, seconds: float) -> float:
        """Let time pass, and give how long neither side has spoken."""
        self.quiet_seconds = 0.0 if self.quiet_seconds is None else self.quiet_seconds + seconds
        return self.quiet_seconds


class NotOwed(Exception):
    """A reply went to a client that was not waiting for one."""
