"""Choosing how many CPU threads each gradient step gets."""

import statistics
import time
from collections import deque
from collections.abc import Callable

Threads = Callable[[int, bool], int]
"""Chooses the next gradient step's threads, given the update's steps so far and whether acting waits for it."""

_WORTH_SHARING_SECONDS = 0.015  # A shorter step gains nothing.
_TIMINGS = 3  # On one thread. The first steps of a process are far slower than the rest.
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
        self._alone = deque[float](maxlen=_TIMINGS)
        self._penalty = self._since_alone = 0.0

    def note(self, threads: int, seconds: float) -> None:
        if threads == 1:
            self._alone.append(seconds)
            self._penalty, self._since_alone = max(0.0, self._penalty - seconds), 0.0
        elif self._alone:
            self._since_alone += seconds
            if seconds > _TOLERANCE * (usual := statistics.median(self._alone)):
                self._penalty += _PENALTY * (seconds - usual)

    def threads(self, free_cores: int) -> int:
        """Return the next step's threads. Now and then that is one, since a step gets cheaper once it is compiled."""
        if len(self._alone) < _TIMINGS or self._penalty:
            return 1
        shortest = min(self._alone)
        return free_cores if shortest > _WORTH_SHARING_SECONDS and self._since_alone < _PENALTY * shortest else 1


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
