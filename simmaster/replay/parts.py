"""`Parts`: cutting the replay buffer's new steps into small copies, for another thread to write to the disk."""

from collections import deque
from typing import NamedTuple

from simmaster.replay.buffer import ReplayBuffer
from simmaster.spaces.layout import Arrays

PART_BYTES = 8 << 20
_MOST_INTERIM = 64


class Part(NamedTuple):
    """A copy of the steps numbered from `first` up to `end`."""

    first: int
    end: int
    arrays: Arrays
    replaces: int
    """How many of the parts just before it hold nothing that it lacks."""


class Parts:
    """Cuts a whole part whenever enough steps have come, and an *interim* part of the rest for each snapshot.

    The next whole part replaces the interim ones, so each step is written twice at most, and the files stay few.
    """

    def __init__(self, buffer: ReplayBuffer, step_bytes: int) -> None:
        self._buffer, self._steps = buffer, max(1, PART_BYTES // step_bytes)
        self._waiting = deque[Part]()
        self.skip_to_end()

    def skip_to_end(self) -> None:
        """Count all the steps so far as saved."""
        self._whole_end = self._end = self._buffer.end
        self._interim = 0

    def cut(self, everything: bool = False) -> None:
        """Cut a whole part if one is due. With `everything`, leave no step out of the parts."""
        buffer, is_crowded = self._buffer, self._interim == _MOST_INTERIM
        is_whole = buffer.end - self._whole_end >= self._steps or is_crowded
        if buffer.end > self._end and (is_whole or everything):
            first = max(buffer.oldest, self._whole_end if is_whole else self._end)
            self._waiting.append(Part(first, buffer.end, buffer.export(first), self._interim if is_whole else 0))
            self._end, self._interim = buffer.end, self._interim + 1
            if is_whole:
                self.skip_to_end()

    def take(self, end: float) -> Part | None:
        """Remove and return the oldest waiting part, unless it goes beyond the step `end`. Any thread may call this."""
        return self._waiting.popleft() if self._waiting and self._waiting[0].end <= end else None
