"""Warnings that a flood of faults cannot turn into a flood of lines."""

import logging
import time

log = logging.getLogger("simmaster")

_BURST = 10
_SECONDS_EACH = 5.0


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
