"""Choosing how many CPU threads each gradient step gets."""

import time
from collections.abc import Callable

Threads = Callable[[int, bool], int]
"""Chooses the next gradient step's threads, given the update's steps so far and whether acting waits for it."""

_WORTH_SHARING_SECONDS = 0.015  # A shorter step gains nothing.
_TOLERANCE = 1.25
_PENALTY = 30.0
"""Seconds on one core for each second that sharing has lost, so that trying again costs 3 % at most."""
_BYTES_A_THREAD = 4 << 20
_INFERENCE = 1 / 3  # Of a forward and a backward pass.
_EMULATION_BYTES = 400_000  # Learning from a row of this size takes about as long as an Atari step.


class CoreSharing:
    """Times gradient steps, to find out whether several threads are faster than one.

    Waiting threads spin, so a recurrent policy's many small operations, or another job, can make them far slower.
    """

    def __init__(self) -> None:
        self._alone: float | None = None
        self._shortest_alone = float("inf")
        self._penalty = 0.0

    def note(self, threads: int, seconds: float) -> None:
        if threads == 1:
            self._alone = seconds if self._alone is None else 0.8 * self._alone + 0.2 * seconds
            self._shortest_alone = min(self._shortest_alone, seconds)
            self._penalty = max(0.0, self._penalty - seconds)
        elif self._alone is not None and seconds > _TOLERANCE * self._alone:
            self._penalty += _PENALTY * (seconds - self._alone)

    def threads(self, free_cores: int) -> int:
        return free_cores if _WORTH_SHARING_SECONDS < self._shortest_alone < float("inf") and not self._penalty else 1


def opportunistic(cores: int, simulators: int) -> Threads:
    """Return a function that gives each gradient step the idle cores as threads, while that measures faster."""
    sharing, threads, began = CoreSharing(), 1, 0.0

    def choose(step: int, withholding: bool) -> int:
        nonlocal threads, began
        if step:
            sharing.note(threads, time.monotonic() - began)
        threads, began = sharing.threads(cores if withholding else max(1, cores - simulators - 1)), time.monotonic()
        return threads

    return choose


def planned(cores: int, row_bytes: int, rows: int, minibatch_size: int, overlapping: bool) -> Threads:
    """Return a function that picks each gradient step's thread count without timing, for deterministic runs.

    With `overlapping`, an update uses one thread for about as long as collecting the next batch takes.
    `row_bytes`, the RAM that a gradient step needs for each row, stands in for the time that it takes.
    """
    threads = max(1, min(cores, row_bytes * min(rows, minibatch_size) // _BYTES_A_THREAD))
    epochs_of_acting = _INFERENCE + _EMULATION_BYTES / (row_bytes * max(1, cores - 1)) if overlapping else 0
    alone = round(epochs_of_acting * rows / minibatch_size)
    return lambda step, withholding: threads if step >= alone else 1
