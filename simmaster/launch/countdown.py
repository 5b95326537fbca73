"""Time limits that a suspended process does not use up."""

import time

_MOST_SECONDS_A_LOOK = 1.0


class Countdown:
    """Look at it often: the time between two looks, as under Ctrl-Z or a slow callback, counts for 1 s at most."""

    def __init__(self, seconds: float) -> None:
        self._left, self._last_look = seconds, time.monotonic()

    def expired(self) -> bool:
        """Whether the time is up."""
        now = time.monotonic()
        self._left, self._last_look = self._left - min(now - self._last_look, _MOST_SECONDS_A_LOOK), now
        return self._left <= 0
