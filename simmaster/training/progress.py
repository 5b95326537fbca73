"""`Progress`: the step counts, learners and episode statistics that the run loop reads, whatever the algorithm."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from simmaster.errors import redacted
from simmaster.learn.handle import LearnerHandle
from simmaster.live import Live
from simmaster.policy.tensors import Tensors
from simmaster.stopwatch import Stopwatch
from simmaster.training.episode_stats import EpisodeStats


class OtherRanks(NamedTuple):
    """The other ranks' latest totals: clients, and steps for each policy since the run was started or resumed."""

    steps: Mapping[str, int]
    clients: int


class Progress(Live, ABC):
    """The base of whatever gathers a run's experience. The master's thread updates it, and any thread may read it."""

    _live = ("stats", "_steps")

    def __init__(self, learning: Mapping[str, LearnerHandle], stats: EpisodeStats, steps: int) -> None:
        self.learning, self.stats = learning, stats
        """The learners of the policies that are not frozen, by name, and the finished episodes."""
        self.began = self.finished = False
        """Whether any environment has been set going, and whether all the steps have been taken and learned from."""
        self.acting, self.withholding = Stopwatch(), Stopwatch()
        """The time that the master has worked, and the time that it has kept clients waiting for a learner."""
        self.other_ranks = OtherRanks({}, 0)
        self.why_inexact: str | None = None
        """Why a deterministic run may now differ from one that was never stopped and never lost a simulator."""
        self._steps = steps

    @property
    def steps(self) -> int:
        """The number of steps in the whole run, over all its ranks and resumes."""
        return self._steps + sum(self.other_ranks.steps.values())

    @property
    def updates(self) -> int:
        return sum(learner.updates for learner in self.learning.values())

    @property
    def batches(self) -> int:
        """A count that rises whenever a learner has taken in a batch, even if that brought no update."""
        return sum(learner.batches for learner in self.learning.values())

    def lose_exactness(self, cause: str) -> None:
        if self.why_inexact is None:
            self.why_inexact = redacted(cause)
            logging.getLogger("simmaster").warning("the run goes on, but is no longer exact: %s", self.why_inexact)

    def steps_of(self, role: str) -> int:
        """Return the steps taken on all ranks by `role`, which names a policy or its self-play opponents."""
        return self.steps_here()[role] + self.other_ranks.steps.get(role, 0)

    @abstractmethod
    def steps_here(self) -> dict[str, int]:
        """Return this rank's step count for each policy and each policy's self-play opponents, by name.

        A policy's count includes the steps that all ranks had taken before the latest resume.
        """

    @abstractmethod
    def masked(self, policy: str) -> bool:
        """Return whether any environment has given this policy an action mask in its info."""

    def self_play_pools(self) -> dict[str, Tensors]:
        """Return a copy of each policy's pool of past weights for self-play, to save in a checkpoint."""
        return {}

    def extra_metrics(self) -> Mapping[str, int]:
        """Return any totals of the algorithm's own, to add to each line of metrics."""
        return {}

    def close(self) -> None:
        """Free the resources used for acting, such as CUDA graphs, once the run has stopped."""
