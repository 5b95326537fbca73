"""Finished episodes: their recent mean, and whether it has reached the target."""

import statistics
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from simmaster.wire.infos import mean_infos, numbers_in

Record = dict[str, Any]
_MOST_UNLOGGED = 50_000


class Scoreboard:
    """The master's thread adds episodes, and any thread reads."""

    def __init__(self, window: int, target: float | None = None) -> None:
        self.episodes = 0
        self.reached = False
        """A full window has met the target. Later episodes are left out, so that the record ends on that window."""
        self.on_room: Callable[[], None] = lambda: None
        """Called when it is no longer `full`."""
        self._target = target
        self._recent: deque[float] = deque(maxlen=window)
        self._recent_info: deque[dict[str, float]] = deque(maxlen=window)
        self._unlogged: list[Record] = []
        self._lock = threading.RLock()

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

    @property
    def full(self) -> bool:
        """Whether nobody has taken the records for so long that acting should wait."""
        return len(self._unlogged) >= _MOST_UNLOGGED

    def add(self, record: Record) -> None:
        """Count a line of `episodes.jsonl`."""
        if self.reached:
            return
        with self._lock:
            self.episodes += 1
            self._recent.append(record["return"])
            self._recent_info.append(numbers_in(record.get("info")))
            self._unlogged.append(record)
            self._judge()

    def take(self) -> list[Record]:
        """The records added since the last call."""
        with self._lock:
            records, self._unlogged = self._unlogged, []
        if len(records) >= _MOST_UNLOGGED:
            self.on_room()
        return records

    def take_with_state(self) -> tuple[list[Record], dict[str, Any]]:
        """The same, and what `restore` needs to carry on just after them."""
        with self._lock:
            return self.take(), {"episodes": self.episodes, "return_mean": self.mean, "returns": list(self._recent)}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Carry on from a state, with this scoreboard's window and target."""
        self.episodes = state["episodes"]
        self._recent.extend(state["returns"])
        self._judge()

    def _judge(self) -> None:
        if self._target is not None and len(self._recent) == self._recent.maxlen:
            self.reached = statistics.fmean(self._recent) >= self._target
