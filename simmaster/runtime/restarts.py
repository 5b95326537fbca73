"""Whether a process that has failed gets another try, and how soon."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from simmaster.errors import SimmasterError

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0


class Restarts:
    """Allows each process `most` in a row. If it `is_logged`, it keeps a record of each until that is taken."""

    def __init__(self, most: int, total: int = 0, is_logged: bool = True) -> None:
        self._own, self._others = total, 0
        self._most = most
        self._in_a_row: Counter[str] = Counter()
        self._last_cause: dict[str, str] = {}
        self._unlogged: deque[dict[str, Any]] = deque(maxlen=None if is_logged else 0)

    @property
    def total(self) -> int:
        """Other ranks' included."""
        return self._own + self._others

    def allow(self, who: str, cause: str, made_progress: bool) -> float:
        """Name the failure, and give the seconds to wait before the restart; or raise it, if it is one too many."""
        before = 0 if made_progress else self._in_a_row[who]
        if before >= self._most:
            tries = f" again, after {before} restart{'s' * (before > 1)} in a row (simulators.max_restarts)"
            raise SimmasterError(f"{who} failed{tries * bool(before)}: {cause}")
        self._in_a_row[who], self._own = before + 1, self._own + 1
        self._unlogged.append({"process": who, "cause": cause})
        detail = ", in the same way as last time." if cause == self._last_cause.get(who) else f": {cause}"
        self._last_cause[who] = cause
        count = f" ({before + 1} of at most {self._most} in a row)" * bool(before)
        logging.getLogger("simmaster").warning("%s failed, and is restarted%s%s", who, count, detail)
        return min(_FIRST_PAUSE_SECONDS * 2.0 ** min(before - 1, 32), _LONGEST_PAUSE_SECONDS) if before else 0.0

    def note(self, records: Sequence[dict[str, Any]]) -> None:
        """Count another rank's, from any one thread."""
        self._unlogged += records
        self._others += len(records)

    def take(self) -> list[dict[str, Any]]:
        """The lines for `restarts.jsonl` since the last call."""
        return [self._unlogged.popleft() for _ in range(len(self._unlogged))]
