"""`Countdown`: a timeout that does not count the time for which the process is suspended, as by Ctrl-Z."""

import time

_LONGEST_GAP_SECONDS = 1.0


class Countdown:
    """A timeout whose `expired` must be polled often: a gap between polls, as under Ctrl-Z, counts for 1 s at most."""

    def __init__(self, seconds: float) -> None:
        self._left, self._last_poll = seconds, time.monotonic()

    def expired(self) -> bool:
        now = time.monotonic()
        self._left, self._last_poll = self._left - min(now - self._last_poll, _LONGEST_GAP_SECONDS), now
        return self._left <= 0
