"""`Restarts`: the retry limit and exponential backoff for failed processes. The caller does the restarting."""

import logging
import time
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from simmaster.config.values import Auto
from simmaster.errors import SimmasterError, redacted

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_USUAL_MOST = 3
_OUTAGE_SECONDS = 600.0


class Restarts:
    """Counts failures, and allows each process `most` restarts in a row. `is_logged` keeps records for `take`.

    `auto` allows three, but keeps retrying for ten minutes through a possible outage, such as a licence server's.
    """

    def __init__(self, most: int | Auto, total: int = 0, is_logged: bool = True) -> None:
        self._own, self._others = total, 0
        self._most, self._waits_out_outages = (_USUAL_MOST, True) if most == "auto" else (most, False)
        self._in_a_row: Counter[str] = Counter()
        self._failing_since: dict[str, float] = {}
        self._last_cause: dict[str, str] = {}
        self._unlogged: deque[dict[str, Any]] = deque(maxlen=None if is_logged else 0)

    @property
    def total(self) -> int:
        """The restarts so far, including other ranks'."""
        return self._own + self._others

    def allow(self, who: str, cause: str, made_progress: bool, may_be_outage: bool = False) -> float:
        """Log the failure of process `who`, and return the seconds to wait before restarting it. Raise past the limit.

        `made_progress` resets the count. Set `may_be_outage` if it worked earlier in the run, but now fails at once.
        """
        cause = redacted(cause)
        before = 0 if made_progress else self._in_a_row[who]
        if not before:
            self._failing_since[who] = time.monotonic()
        is_patient = may_be_outage and self._waits_out_outages
        left = self._failing_since[who] + _OUTAGE_SECONDS - time.monotonic()
        if before >= self._most and not (is_patient and left > 0):
            tries = f" again, after {before} restart{'s' if before > 1 else ''} in a row (simulators.max_restarts)"
            raise SimmasterError(f"{who} failed{tries if before else ''}: {cause}")
        self._in_a_row[who], self._own = before + 1, self._own + 1
        self._unlogged.append({"process": who, "cause": cause})
        detail = ", in the same way as last time." if cause == self._last_cause.get(who) else f": {cause}"
        self._last_cause[who] = cause
        limit = (
            f"for up to {max(0, left):.0f} s more" if is_patient else f"{before + 1} of at most {self._most} in a row"
        )
        count = f" ({limit})" if before else ""
        logging.getLogger("simmaster").warning("%s failed, and is restarted%s%s", who, count, detail)
        if not before:
            return 0.0
        doublings = min(before - 1, 32)  # Many more would overflow a float.
        return min(_FIRST_PAUSE_SECONDS * 2.0**doublings, _LONGEST_PAUSE_SECONDS)

    def note(self, records: Sequence[dict[str, Any]]) -> None:
        """Add another rank's restart records to the total and the log. Only one thread, any one, may call it."""
        self._unlogged += records
        self._others += len(records)

    def take(self) -> list[dict[str, Any]]:
        """Remove and return the new lines for `restarts.jsonl`."""
        return [self._unlogged.popleft() for _ in range(len(self._unlogged))]
