"""Turning a run's counters into the lines of `metrics.jsonl`."""

import time
from collections import deque
from typing import Any

from simmaster.master.master import SimulatorMaster
from simmaster.training.scoreboard import Scoreboard
from simmaster.training.trainer import Trainer

_RATE_SECONDS = 5.0
_LATEST = ("lr", "learned_steps", "updates")
_PARTS = ("simulators", "predictor", "learner")


class Meter:
    """Measures from now. The run had trained for `seconds` before."""

    def __init__(self, trainer: Trainer, scoreboard: Scoreboard, master: SimulatorMaster, seconds: float) -> None:
        self._trainer, self._scoreboard, self._master = trainer, scoreboard, master
        self._began = time.monotonic() - seconds
        self._latest: list[dict[str, float]] = []
        self._history = deque([self._counters()])

    @property
    def seconds(self) -> float:
        """Since training began."""
        return time.monotonic() - self._began

    def since_report(self) -> tuple[float, int]:
        """The seconds and steps since the last report."""
        last = self._history[-1]
        return self.seconds - last["seconds"], self._trainer.pacing.steps - int(last["steps"])

    def report(self, last: bool = False) -> dict[str, Any] | None:
        """Totals, recent rates, and mean losses since the last report. None if there has been no update since.

        The `last` is also due if there have only been steps since, and then repeats the latest update's losses.
        """
        pending = self._trainer.learning.metrics
        updates = [pending.popleft() for _ in range(len(pending))]
        if not (updates := updates or (self._latest if last and self.since_report()[1] else [])):
            return None
        self._latest = updates[-1:]
        now, history = self._counters(), self._history
        while len(history) > 1 and self._spans_enough(history[1], now):
            history.popleft()
        then = history[0]
        history.append(now)
        rates = {name: (now[name] - then[name]) / (now["seconds"] - then["seconds"]) for name in now}
        busy = {part: min(1.0, max(0.0, rates[part])) for part in _PARTS}
        metrics = {
            "steps": int(now["steps"]),
            "seconds": round(now["seconds"], 3),
            "updates": int(updates[-1]["updates"]),
            "learned_steps": int(updates[-1]["learned_steps"]),
            "episodes": self._scoreboard.episodes,
            "steps_per_second": round(rates["steps"], 1),
            "return_mean": self._scoreboard.mean,
            **{f"info/{name}": mean for name, mean in self._scoreboard.info_means.items()},
            "lr": updates[-1]["lr"],
            **{f"{part}_busy": round(share, 3) for part, share in busy.items()},
            "withheld": round(min(1.0, rates["withheld"]), 3),
            "dropped_messages": self._master.dropped_messages,
            "bottleneck": max(busy, key=busy.__getitem__),
        }
        for name in dict.fromkeys(name for update in updates for name in update if name not in _LATEST):
            values = [update[name] for update in updates if name in update]
            metrics[f"loss/{name}" if name in metrics else name] = sum(values) / len(values)  # Ours keep their names.
        return metrics

    @staticmethod
    def _spans_enough(then: dict[str, float], now: dict[str, float]) -> bool:
        """Over less than this, rates swing with the learner's cycle."""
        return now["seconds"] - then["seconds"] >= _RATE_SECONDS and now["steps"] > then["steps"]

    def _counters(self) -> dict[str, float]:
        peers = list(self._master._exchange.table.peers.values())
        return {
            "seconds": self.seconds,
            "steps": self._trainer.pacing.steps,
            "simulators": sum(peer.busy_seconds for peer in peers) / max(1, len(peers)),
            "predictor": self._trainer.acting.seconds,
            "learner": self._trainer.learning.busy.seconds,
            "withheld": self._trainer.withholding.seconds,
        }
