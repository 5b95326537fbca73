"""When to act, when to hold actions back, and when a batch is due. Arithmetic only."""

from dataclasses import dataclass, field


@dataclass
class Pacing:
    """Keeps acting within `max_lag` batches of learning, and within the run's `budget` of steps.

    A *barrier* stops acting at a set number of steps, waits for the actions in flight and closes
    every open segment. There is one after each batch when `max_lag` is 0, and one at the budget.
    """

    batch_size: int
    max_lag: int
    budget: int
    steps: int = 0
    """Actions whose outcome has come back."""
    in_flight: int = 0
    """Actions whose outcome has not."""
    handed_over: int = 0
    """Rows given to the learner."""
    _barrier: int = field(init=False)

    def __post_init__(self) -> None:
        self.pass_barrier()

    def may_act(self, backlog: int) -> bool:
        """`backlog` counts the batches that are complete but not yet learned."""
        return backlog <= self.max_lag and self.steps + self.in_flight < self._barrier

    def batch_is_due(self, closed_rows: int) -> bool:
        """Whether to cut a batch from closed segments alone, with no barrier."""
        return self.max_lag > 0 and closed_rows >= self.batch_size and not self._is_last_batch(self.handed_over)

    @property
    def at_barrier(self) -> bool:
        """Whether it is time to close every segment."""
        return self.steps >= self._barrier and self.in_flight == 0

    def batches_at_barrier(self, rows: int) -> int:
        """How many equal batches to make of all that a barrier closed."""
        return max(1, round(rows / self.batch_size)) if self.max_lag > 0 else 1

    def pass_barrier(self) -> None:
        """Set the next barrier."""
        take_turns = self.max_lag == 0 and not self._is_last_batch(self.steps)
        self._barrier = self.steps + self.batch_size if take_turns else self.budget

    def _is_last_batch(self, done: int) -> bool:
        """The last batch takes up to half as much again, so that no run ends on an update from a few rows."""
        return self.budget - done < 1.5 * self.batch_size
