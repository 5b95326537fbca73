"""`ReplayLearnerHandle`: the learner's thread for a replay buffer, through which that is saved and restored."""

from collections.abc import Sequence

from simmaster.learn.handle import LearnerHandle
from simmaster.learn.replayed.learner import ReplayLearner
from simmaster.policy.tensors import Tensors
from simmaster.replay.buffer import SavedPart
from simmaster.replay.parts import Part


class ReplayLearnerHandle(LearnerHandle):
    """Runs a `ReplayLearner`. Its snapshots omit the replay buffer's steps, which `take_part` returns in parts."""

    learner: ReplayLearner
    is_whole = True
    """False if a part of the replay buffer was missing when the run resumed."""

    @property
    def buffer_bytes(self) -> int:
        """About the size of the full replay buffer."""
        return self.learner.sampler.buffer.bytes_when_full(self.policy.state_size)

    def take_part(self, end: float) -> Part | None:
        """Return the oldest part of the buffer that has yet to be saved, unless it goes beyond the step `end`."""
        return self.learner.parts.take(end)

    def restore_replay(self, state: Tensors, parts: Sequence[SavedPart | None]) -> None:
        self.learner.restore_replay(state, parts)
        self.is_whole = None not in parts
