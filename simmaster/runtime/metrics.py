"""Turning a run's counters into the lines of `metrics.jsonl`."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from simmaster.learn.handle import LearnerHandle
from simmaster.report.bottleneck import PARTS
from simmaster.training.driver import Driver
from simmaster.training.progress import Progress

_RATE_SECONDS = 5.0
_LATEST = ("lr", "learned_steps", "updates", "replay_steps")
_Updates = Sequence[Mapping[str, float]]


class MetricsMeter:
    """Measures a run's throughput, load and losses. `seconds` is the training time before the latest resume."""

    def __init__(
        self, learners: Mapping[str, LearnerHandle], progress: Progress, driver: Driver, seconds: float
    ) -> None:
        self._progress, self._driver = progress, driver
        self._began = time.monotonic() - seconds
        self._latest: dict[str, _Updates] = {
            name: [each.latest_metrics] if each.latest_metrics else [] for name, each in progress.learning.items()
        }
        self._totals = {name: (each.updates, each.learned_steps) for name, each in learners.items()}
        self._history = deque([self._counters()])

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def since_report(self) -> tuple[float, int]:
        last = self._history[-1]
        return self.seconds - last["seconds"], self._progress.steps - int(last["steps"])

    def report(self, last: bool = False, even_if_stale: bool = False) -> dict[str, Any] | None:
        """Return the totals, recent throughput and mean losses, or None if there is no update since the last report.

        For the `last` report, new steps are enough, and `even_if_stale` needs none. A policy with no new update
        repeats its latest losses.
        """
        fresh = {name: learner.take_metrics() for name, learner in self._progress.learning.items()}
        updates = {name: found for name in fresh if (found := fresh[name] or self._latest[name])}
        if not (any(fresh.values()) or (updates and last and (even_if_stale or self.since_report()[1]))):
            return None
        for name, found in updates.items():
            self._latest[name] = found[-1:]
            self._totals[name] = int(found[-1]["updates"]), int(found[-1]["learned_steps"])
        now, rates = self._rates()
        busy = {part: min(1.0, max(0.0, rates[part])) for part in PARTS}
        stats = self._progress.stats
        metrics = {
            "steps": int(now["steps"]),
            "seconds": round(now["seconds"], 3),
            "updates": sum(updates for updates, _ in self._totals.values()),
            "learned_steps": sum(steps for _, steps in self._totals.values()),
            "episodes": sum(stats.episodes.values()),
            "steps_per_second": round(rates["steps"], 1),
            **self._scores(stats.lead),
            **self._driver.env_metrics(),
            **{f"{part}_busy": round(share, 3) for part, share in busy.items()},
            "withheld": round(min(1.0, rates["withheld"]), 3),
            "clients": self._driver.clients + self._progress.other_ranks.clients,
            "dropped_messages": self._driver.dropped_messages,
            **self._progress.extra_metrics(),
            "bottleneck": max(busy, key=busy.__getitem__),
            "compute_path": self._progress.learning[next(iter(updates))].path,
        }
        metrics = _with_losses(metrics, next(iter(updates.values())))
        if len(self._totals) > 1:
            for name in self._totals:
                own = _with_losses(self._totals_of(name) | self._scores(name), updates.get(name, ()))
                metrics |= {f"policies/{name}/{key}": value for key, value in own.items()}
        return metrics

    def _scores(self, name: str) -> dict[str, Any]:
        stats = self._progress.stats
        infos = {f"info/{key}": mean for key, mean in stats.info_means(name).items()}
        return {"return_mean": stats.mean(name), **infos}

    def _totals_of(self, name: str) -> dict[str, int]:
        steps, episodes = self._progress.steps_of(name), self._progress.stats.episodes[name]
        return {"steps": steps, "updates": self._totals[name][0], "episodes": episodes}

    def _rates(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the counters' current values, and their rates per second over the last few seconds."""
        now, history = self._counters(), self._history
        # Over a shorter span, throughput would swing with the learner's cycle.
        earliest = now["seconds"] - _RATE_SECONDS
        while len(history) > 1 and history[1]["seconds"] <= earliest and history[1]["steps"] < now["steps"]:
            history.popleft()
        then = history[0]
        history.append(now)
        return now, {name: (now[name] - then[name]) / (now["seconds"] - then["seconds"]) for name in now}

    def _counters(self) -> dict[str, float]:
        progress = self._progress
        return {
            "seconds": self.seconds,
            "steps": progress.steps,
            "simulators": self._driver.simulator_seconds(),
            "predictor": progress.acting.seconds,
            "learner": max(learner.busy.seconds for learner in progress.learning.values()),
            "withheld": progress.withholding.seconds,
        }


def _with_losses(metrics: dict[str, Any], updates: _Updates) -> dict[str, Any]:
    """Return `metrics` plus the latest learning rate and replay size, and each loss averaged over `updates`."""
    last = updates[-1] if updates else {}
    metrics = metrics | {name: last[name] for name in ("lr", "replay_steps") if name in last}
    for name in dict.fromkeys(name for update in updates for name in update if name not in _LATEST):
        values = [update[name] for update in updates if name in update]
        # The run's own metrics keep their names.
        metrics[f"loss/{name}" if name in metrics else name] = sum(values) / len(values)
    return metrics
