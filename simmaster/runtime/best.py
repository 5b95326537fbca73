"""`BestTracker`: choosing the best checkpoint by training returns, in a run that has no periodic evaluation."""

import math
import time
from typing import NamedTuple

import numpy as np

from simmaster.rundir.checkpoints import Checkpoints, Snapshot
from simmaster.training.episode_stats import EpisodeStats

_CORE_SHARE, _TIME_SHARE = 0.02, 0.25  # The most that writing candidates may take: of a core, and of the time.
_UPDATES_ON_TRIAL = 2
_STANDARD_ERRORS = 3


class _Trial(NamedTuple):
    score: float
    deviation: float
    updates: int
    totals: tuple[int, float]


class BestTracker:
    """Makes a snapshot the candidate for the best checkpoint whenever `return_mean` is at its highest.

    It is accepted if the next few `episodes` show no sudden fall. Otherwise the update that began a collapse
    would be saved with the score of those before it.
    """

    def __init__(self, checkpoints: Checkpoints, stats: EpisodeStats, episodes: int) -> None:
        self._checkpoints, self._stats, self._episodes = checkpoints, stats, max(2, episodes)
        self._trial: _Trial | None = None
        self._not_before = 0.0

    @property
    def wants_candidate(self) -> bool:
        if self._trial is not None or time.monotonic() < self._not_before:
            return False
        return (score := self._stats.lead_score) is not None and self._checkpoints.would_beat(score)

    def propose(self, snapshot: Snapshot) -> None:
        """Save a snapshot as the candidate for best checkpoint, for `review` to accept or reject later."""
        began, began_computing = time.monotonic(), time.thread_time()
        self._checkpoints.propose(snapshot, score := snapshot.facts["return_mean"])
        deviation = float(np.std(snapshot.facts["returns"]))
        self._trial = _Trial(score, deviation, snapshot.updates, self._stats.lead_totals)
        computed, elapsed = time.thread_time() - began_computing, time.monotonic() - began
        self._not_before = began + max(computed / _CORE_SHARE, elapsed / _TIME_SHARE)

    def review(self, updates: int, is_last_chance: bool = False) -> None:
        """Accept the candidate, or reject it if returns have fallen.

        Do nothing until enough episodes and updates have followed it, unless `is_last_chance`.
        """
        if (trial := self._trial) is None:
            return
        count, total = (now - then for now, then in zip(self._stats.lead_totals, trial.totals, strict=True))
        if not is_last_chance and (count < self._episodes or updates < trial.updates + _UPDATES_ON_TRIAL):
            return
        self._trial = None
        allowance = _STANDARD_ERRORS * trial.deviation * math.sqrt(count) + 1e-6 * abs(total)
        if total >= count * trial.score - allowance:
            self._checkpoints.accept_candidate()
        else:
            self._checkpoints.withdraw_candidate()
