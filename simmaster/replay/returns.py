"""`ReturnRange`: how large the discounted returns get, from which Q-values take their scale."""

from simmaster.live import Live
from simmaster.replay.buffer import Transitions


class ReturnRange(Live):
    """Follows the discounted sum of the rewards' sizes through each client's episode, and keeps the `largest`."""

    _live = ("_episodes",)

    def __init__(self) -> None:
        self.largest = 0.0
        self._episodes: dict[int, tuple[float, float]] = {}  # By client: that sum, and the sum of the discounts.

    def add(self, steps: Transitions, gamma: float) -> None:
        columns = steps.client, steps.first, steps.reward, steps.truncated & ~steps.terminated
        for client, is_first, reward, is_cut_short in zip(*(each.tolist() for each in columns), strict=True):
            total, horizon = (0.0, 0.0) if is_first else self._episodes.get(client, (0.0, 0.0))
            total, horizon = self._episodes[client] = gamma * total + abs(reward), gamma * horizon + 1
            self.largest = max(self.largest, total)
            if is_cut_short:  # Values bootstrap through a time limit, as if such rewards went on for ever.
                self.cover_endless(total / horizon, gamma)

    def cover_endless(self, reward: float, gamma: float) -> None:
        """Allow for a reward of this size at every step."""
        if gamma < 1:
            self.largest = max(self.largest, reward / (1 - gamma))
