"""Whether a process that has failed gets another try, and how soon."""

import logging
from collections import Counter
from typing import Any

from simmaster.errors import SimmasterError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0


class Restarts:
    """Allows each process `most` in a row."""

    def __init__(self, most: int, total: int = 0) -> None:
        self.total = total
        self._most = most
        self._in_a_row: Counter[str] = Counter()
        self._last_cause: dict[str, str] = {}
        self._unlogged: list[dict[str, Any]] = []

    def allow(self, who: str, cause: str, made_progress: bool) -> float:
        """Name the failure, and give the seconds to wait before the restart; or raise it, if it is one too many."""
        before = 0 if made_progress else self._in_a_row[who]
        if before >= self._most:
            tries = f" again, after {before} restart{'s' * (before > 1)} in a row (simulators.max_restarts)"
            raise SimmasterError(f"{who} failed{tries * bool(before)}: {cause}")
        self._in_a_row[who], self.total = before + 1, self.total + 1
        self._unlogged.append({"process": who, "cause": cause})
        detail = ", in the same way as last time." if cause == self._last_cause.get(who) else f": {cause}"
        self._last_cause[who] = cause
        count = f" ({before + 1} of at most {self._most} in a row)" * bool(before)
        logging.getLogger("simmaster").warning("%s failed, and is restarted%s%s", who, count, detail)
        return min(_FIRST_PAUSE_SECONDS * 2.0 ** min(before - 1, 32), _LONGEST_PAUSE_SECONDS) if before else 0.0

    def take(self) -> list[dict[str, Any]]:
        """The lines for `restarts.jsonl` since the last call."""
        records, self._unlogged = self._unlogged, []
        return records
