"""Finished episodes: each policy's recent mean, and whether the leading one's has reached the target."""

import statistics
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from simmaster.wire.infos import mean_infos, numbers_in

Record = dict[str, Any]
_MOST_UNLOGGED = 50_000


class Scoreboard:
    """The master's thread adds episodes, and any thread reads. The first of the `policies` leads."""

    def __init__(self, policies: Sequence[str], window: int, target: float | None = None) -> None:
        self.lead = policies[0]
        self.episodes = dict.fromkeys(policies, 0)
        self.reached = False
        """A full window has met the target. Later episodes are left out, so that the record ends on that window."""
        self.on_room: Callable[[], None] = lambda: None
        """Called when it is no longer `full`."""
        self._target, self._steps = target, 0
        self._recent = {name: deque[float](maxlen=window) for name in policies}
        self._recent_info = {name: deque[dict[str, float]](maxlen=window) for name in policies}
        self._unlogged: list[Record] = []
        self._lock = threading.RLock()

    def mean(self, policy: str) -> float | None:
        """Over the window, or over as much of it as there is."""
        with self._lock:
            return statistics.fmean(recent) if (recent := self._recent[policy]) else None

    def info_means(self, policy: str) -> dict[str, float]:
        """Of each number in the window's infos, over the episodes that have it."""
        with self._lock:
            return mean_infos(self._recent_info[policy])

    @property
    def full(self) -> bool:
        """Whether nobody has taken the records for so long that acting should wait."""
        return len(self._unlogged) >= _MOST_UNLOGGED

    def add(self, policy: str, record: Record) -> None:
        """Count a line of `episodes.jsonl`."""
        if self.reached:
            return
        with self._lock:  # Other ranks' come from another thread, and the log must not go back.
            record["steps"] = self._steps = max(self._steps, record["steps"])
            self.episodes[policy] += 1
            self._recent[policy].append(record["return"])
            self._recent_info[policy].append(numbers_in(record.get("info")))
            self._unlogged.append(record)
            self._judge()

    def take(self) -> list[Record]:
        """The records added since the last call."""
        with self._lock:
            records, self._unlogged = self._unlogged, []
        if len(records) >= _MOST_UNLOGGED:
            self.on_room()
        return records

    def take_with_state(self) -> tuple[list[Record], dict[str, dict[str, Any]]]:
        """The same, and by policy what `restore` needs to carry on just after them."""
        with self._lock:
            return self.take(), {
                name: {"episodes": count, "return_mean": self.mean(name), "returns": list(self._recent[name])}
                for name, count in self.episodes.items()
            }

    def restore(self, policy: str, state: Mapping[str, Any]) -> None:
        """Carry on from a state, with this scoreboard's window and target."""
        self.episodes[policy] = state["episodes"]
        self._recent[policy].extend(state["returns"])
        self._judge()

    def _judge(self) -> None:
        if self._target is not None and len(recent := self._recent[self.lead]) == recent.maxlen:
            self.reached = statistics.fmean(recent) >= self._target
