"""Finished episodes: their recent mean, and whether it has reached the target."""

import statistics
import threading
from collections import deque
from typing import Any

from simmaster.wire.infos import mean_infos, numbers_in

Record = dict[str, Any]


class Scoreboard:
    """The master's thread adds episodes, and any thread reads."""

    def __init__(self, window: int, target: float | None = None) -> None:
        self.episodes = 0
        self.reached = False
        """A full window has met the target. Later episodes are left out, so that the record ends on that window."""
        self._target = target
        self._recent: deque[float] = deque(maxlen=window)
        self._recent_info: deque[dict[str, float]] = deque(maxlen=window)
        self._unlogged: list[Record] = []
        self._lock = threading.Lock()

    @property
    def mean(self) -> float | None:
        """Over the window, or over as much of it as there is."""
        with self._lock:
            return statistics.fmean(self._recent) if self._recent else None

    @property
    def info_means(self) -> dict[str, float]:
        """Of each number in the window's infos, over the episodes that have it."""
        with self._lock:
            return mean_infos(self._recent_info)

    def add(self, record: Record) -> None:
        """Count a line of `episodes.jsonl`."""
        if self.reached:
            return
        with self._lock:
            self.episodes += 1
            self._recent.append(record["return"])
            self._recent_info.append(numbers_in(record.get("info")))
            self._unlogged.append(record)
            if self._target is not None and len(self._recent) == self._recent.maxlen:
                self.reached = statistics.fmean(self._recent) >= self._target

    def take(self) -> list[Record]:
        """The records added since the last call."""
        with self._lock:
            records, self._unlogged = self._unlogged, []
        return records
