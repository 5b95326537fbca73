"""How many threads a gradient step gets."""

import time
from collections.abc import Callable

Threads = Callable[[int, bool], int]
"""Asked before each gradient step, with the number that the update has taken and whether acting waits for it."""

_WORTH_SHARING_SECONDS = 0.015  # A shorter step gains nothing.
_TOLERANCE = 1.25
_PENALTY = 30.0
"""Seconds on one core for each second that sharing has lost, so that trying again costs 3 % at most."""
_BYTES_A_THREAD = 4 << 20
_INFERENCE = 1 / 3  # Of a forward and a backward pass.
_EMULATION_BYTES = 400_000  # Learning from a row of this size takes about as long as an Atari step.


class CoreSharing:
    """Threads spin while they wait for each other, so many small operations, as a recurrent policy has, or
    another job on the machine can make sharing several times slower than one core.
    """

    def __init__(self) -> None:
        self._alone: float | None = None
        self._shortest_alone = float("inf")
        self._penalty = 0.0

    def note(self, threads: int, seconds: float) -> None:
        """A step has taken this long."""
        if threads == 1:
            self._alone = seconds if self._alone is None else 0.8 * self._alone + 0.2 * seconds
            self._shortest_alone = min(self._shortest_alone, seconds)
            self._penalty = max(0.0, self._penalty - seconds)
        elif self._alone is not None and seconds > _TOLERANCE * self._alone:
            self._penalty += _PENALTY * (seconds - self._alone)

    def threads(self, free_cores: int) -> int:
        """For the next step."""
        return free_cores if _WORTH_SHARING_SECONDS < self._shortest_alone < float("inf") and not self._penalty else 1


def opportunistic(cores: int, simulators: int) -> Threads:
    """Take the cores that nothing else needs just now, for as long as that proves faster."""
    sharing, threads, began = CoreSharing(), 1, 0.0

    def choose(step: int, withholding: bool) -> int:
        nonlocal threads, began
        if step:
            sharing.note(threads, time.monotonic() - began)
        threads, began = sharing.threads(cores if withholding else max(1, cores - simulators - 1)), time.monotonic()
        return threads

    return choose


def planned(cores: int, row_bytes: int, rows: int, minibatch_size: int, overlapping: bool) -> Threads:
    """For a deterministic run, whose results would vary with the threads: they follow from the work alone.

    An update keeps to one thread for about as long as the next batch takes to act, if that is `overlapping`.
    `row_bytes`, the memory that a gradient step needs for each row, stands in for the time that it takes.
    """
    threads = max(1, min(cores, row_bytes * min(rows, minibatch_size) // _BYTES_A_THREAD))
    epochs_of_acting = overlapping * (_INFERENCE + _EMULATION_BYTES / (row_bytes * max(1, cores - 1)))
    alone = round(epochs_of_acting * rows / minibatch_size)
    return lambda step, withholding: threads if step >= alone else 1
