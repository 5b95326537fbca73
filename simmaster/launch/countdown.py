"""Time limits that a suspended process does not use up."""

import time

_LONGEST_GAP_SECONDS = 1.0


class Countdown:
    """A time limit to poll often. A gap between two polls, as under Ctrl-Z, counts for 1 s at most."""

    def __init__(self, seconds: float) -> None:
        self._left, self._last_poll = seconds, time.monotonic()

    def expired(self) -> bool:
        now = time.monotonic()
        self._left, self._last_poll = self._left - min(now - self._last_poll, _LONGEST_GAP_SECONDS), now
        return self._left <= 0
