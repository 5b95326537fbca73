"""`ThrottledLog` and `FloodGuard`: rate limits on log messages, and on clients that flood the master."""

import logging
import time

log = logging.getLogger("simmaster")

_BURST = 10
_SECONDS_EACH = 5.0
_FLOOD_MESSAGES = 16
_FLOOD_SECONDS = 1.0
_PAUSE_SECONDS = 1e-4


class ThrottledLog:
    """Logs the first few messages with each template at once, and after that one every few seconds."""

    def __init__(self, level: int = logging.WARNING) -> None:
        self._level = level
        self._busy_until: dict[str, float] = {}

    def __call__(self, template: str, *arguments: object) -> None:
        now = time.monotonic()
        busy_until = max(self._busy_until.get(template, now), now) + _SECONDS_EACH
        if busy_until <= now + _BURST * _SECONDS_EACH:
            self._busy_until[template] = busy_until
            log.log(self._level, template, *arguments)


class FloodGuard:
    """Ends a round ("turn") of socket reads early, so that a flooding connection cannot keep the others waiting.

    A turn normally reads all that waits, and only then are batches answered. A client that waits for its answers has
    little to send in one turn. A connection that sends many messages is flooding, and for a while after that each of
    its messages ends the turn. ZeroMQ reads the connections in rotation, so the others go first in the next one.
    When they are still busy with their answers, the master pauses, so that the flood does not take their processor.
    """

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}  # The messages in this turn, by connection.
        self._flooding: set[int] = set()
        self._flood_ends_at = self._pause = 0.0
        self._latest, self._changed_at = -1, 0.0  # The connection last heard, and when it followed another.

    def begin_turn(self) -> None:
        self._counts.clear()
        if self._flooding and time.monotonic() > self._flood_ends_at:
            self._flooding.clear()

    def ends_turn(self, connection: int, was_awaited: bool) -> bool:
        """Count a message, and return whether its sender is flooding. An expected one (`was_awaited`) never counts."""
        now = time.monotonic()
        if not (is_again := connection == self._latest):
            self._latest, self._changed_at = connection, now
        if was_awaited:
            return False
        self._counts[connection] = count = self._counts.get(connection, 0) + 1
        if count > _FLOOD_MESSAGES:
            self._flooding.add(connection)
            self._flood_ends_at = now + _FLOOD_SECONDS
        if connection not in self._flooding:
            return False
        if is_again and now - self._changed_at < _FLOOD_SECONDS:  # A client that is alone may send all that it likes.
            self._pause = _PAUSE_SECONDS
        return True

    def take_pause(self) -> float:
        """Return the seconds to sleep before the next round of reads, and reset that pause to zero."""
        pause, self._pause = self._pause, 0.0
        return pause
