"""How far a run has got, whatever its algorithm."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from simmaster.learn.handle import LearnerHandle
from simmaster.policy.tensors import Tensors
from simmaster.stopwatch import Stopwatch


class OtherRanks(NamedTuple):
    """The other ranks together, as last heard."""

    steps: Mapping[str, int]
    """By role, since the run was last started."""
    clients: int


class Progress(Protocol):
    """A run's counters and learners. The master's thread keeps it, and any thread reads it."""

    learning: dict[str, LearnerHandle]
    """By the name of each policy in training."""
    began: bool
    """Some client has been sent an action, or some worker has played."""
    acting: Stopwatch
    withholding: Stopwatch
    other_ranks: OtherRanks

    @property
    def steps(self) -> int:
        """The steps of the whole run, over all its ranks and resumes."""

    @property
    def updates(self) -> int:
        """Those of the policies in training."""

    @property
    def finished(self) -> bool:
        """The budget is spent, and the learners have nothing left to do."""

    def steps_of(self, role: str) -> int:
        """One role's steps, on all ranks."""

    def masked(self, policy: str) -> bool:
        """Whether some info has held an action mask."""

    def pools(self) -> dict[str, Tensors]:
        """Each self-playing policy's snapshots."""

    def counts(self) -> Mapping[str, int]:
        """Any totals of the algorithm's own, for each report."""
