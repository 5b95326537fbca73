"""`Pacing`: when a batch is due, and when acting must pause: at the run's end, or after each batch with no lag."""

import math
from dataclasses import dataclass, field

from simmaster.live import Live


@dataclass
class Pacing(Live):
    """Decides when to cut a batch and when to stop at a barrier. All its counts are of one policy's steps.

    A *barrier* stops acting at a set number of steps, waits for the actions in flight and closes
    every open segment. There is one after each batch when `max_lag` is 0, and one at the budget.
    """

    batch_size: int
    max_lag: int
    handed_over: int = 0
    """The steps given to the learner."""
    budget: float = math.inf
    """The steps that the policy will have taken when the run ends. Beside other policies that is a forecast."""
    last_barrier: int = field(init=False)
    _live = ("handed_over", "budget", "last_barrier")

    def __post_init__(self) -> None:
        self.last_barrier = self.handed_over

    def is_at_barrier(self, steps: int) -> bool:
        """Return whether acting must pause after `steps` actions, counting those whose results have not come back."""
        takes_turns = self.max_lag == 0 and not self._is_last_batch(self.last_barrier)
        return steps >= (self.last_barrier + self.batch_size if takes_turns else self.budget)

    def batch_is_due(self, closed_rows: int) -> bool:
        """Return whether to send a batch while acting goes on, given `closed_rows` steps in finished segments."""
        return self.max_lag > 0 and closed_rows >= self.batch_size and not self._is_last_batch(self.handed_over)

    def batches_at_barrier(self, rows: int) -> int:
        """Return how many equal batches to split `rows` steps into, when acting has paused to send them all."""
        return max(1, round(rows / self.batch_size)) if self.max_lag > 0 else 1

    def _is_last_batch(self, done: int) -> bool:
        # The last batch may be half as large again, so that no run ends on an update from a few rows.
        return self.budget - done < 1.5 * self.batch_size
