"""Limits on what a flood of messages can take: lines of the log, and the master's time."""

import logging
import time

log = logging.getLogger("simmaster")

_BURST = 10
_SECONDS_EACH = 5.0
_FLOOD_MESSAGES = 16
_FLOOD_SECONDS = 1.0


class Warnings:
    """Logs the first few of each kind at once, and after that one every few seconds."""

    def __init__(self, level: int = logging.WARNING) -> None:
        self._level = level
        self._paid_until: dict[str, float] = {}

    def __call__(self, template: str, *arguments: object) -> None:
        """Warnings with the same template are one kind."""
        now = time.monotonic()
        paid_until = max(self._paid_until.get(template, now), now) + _SECONDS_EACH
        if paid_until <= now + _BURST * _SECONDS_EACH:
            self._paid_until[template] = paid_until
            log.log(self._level, template, *arguments)


class Shares:
    """Ends a turn of reading early, so that a connection that floods cannot keep the others waiting.

    A turn normally reads all that waits, and only then are batches answered. A client that waits for its answers has
    little to send in one turn. A connection that sends many messages is flooding, and for a while after that each of
    its messages ends the turn. ZeroMQ reads the connections in rotation, so the others go first in the next one.
    """

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}  # The messages in this turn, by connection.
        self._flooding: set[int] = set()
        self._pardon_at = 0.0

    def begin_turn(self) -> None:
        """Start counting again."""
        self._counts.clear()
        if self._flooding and time.monotonic() > self._pardon_at:
            self._flooding.clear()

    def ends_turn(self, connection: int) -> bool:
        """Count a message, and say whether its connection is flooding."""
        self._counts[connection] = count = self._counts.get(connection, 0) + 1
        if count > _FLOOD_MESSAGES:
            self._flooding.add(connection)
            self._pardon_at = time.monotonic() + _FLOOD_SECONDS
        return connection in self._flooding
