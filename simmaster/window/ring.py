"""A ring buffer of a simulator's recent rewards and values, from which it draws steps to replay by priority."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

SLOTS = 500
STEP_KEY = "window_step"
"""In a request's info: the number of the step that it begins."""

_NEW_PRIORITY = 0.01
_PRIORITY_DECAY = 0.99
_DRAWS = 2


class Draw(NamedTuple):
    """A step chosen for replay, with its importance weight, value and GAE advantage: a `feed` message's fields."""

    idx: int
    """The step's number, counted since the client started. Its slot is `idx % SLOTS`."""
    weight: float
    value: float
    gaelam: float


class Ring:
    """The rewards, values and replay priorities of the current episode's last `SLOTS` steps."""

    def __init__(self, gamma: float, lam: float, rng: np.random.Generator) -> None:
        self._gamma, self._rng = gamma, rng
        self._traces = (gamma * lam) ** np.arange(SLOTS)
        self._credit = _PRIORITY_DECAY ** np.arange(SLOTS)
        self._rewards, self._values, self._priorities = np.zeros((3, SLOTS))
        self._oldest = self._next = 0  # The valid steps are those from `_oldest` up to `_next`.

    def push(self, reward: float, value: float) -> None:
        """Add a step. A reward raises the priority of the steps that led to it."""
        slot = self._next % SLOTS
        self._rewards[slot], self._values[slot], self._priorities[slot] = reward, value, _NEW_PRIORITY
        self._next += 1
        self._oldest = max(self._oldest, self._next - SLOTS)
        if reward:
            newest_first = self._slots()[::-1]
            self._priorities[newest_first] += self._credit[: len(newest_first)]

    def draw(self, bootstrap: float) -> Iterator[Draw]:
        """Draw two steps in proportion to priority. `bootstrap` is the value of the state after the newest."""
        if not (slots := self._slots()).size:
            return
        priorities, values = self._priorities[slots], self._values[slots]
        errors = self._rewards[slots] + self._gamma * np.append(values[1:], bootstrap) - values
        cumulative = priorities.cumsum()
        for at in cumulative.searchsorted(self._rng.random(_DRAWS) * cumulative[-1]).tolist():
            gaelam = errors[at:] @ self._traces[: len(slots) - at]
            yield Draw(self._oldest + at, float(priorities.min() / priorities[at]), float(values[at]), float(gaelam))

    def drain(self, bootstrap: float) -> Iterator[Draw]:
        """Empty the ring at an episode's end: draw, retire the oldest step, and so on until none is left."""
        while self._oldest < self._next:
            yield from self.draw(bootstrap)
            self._oldest += 1

    def _slots(self) -> np.ndarray:
        return np.arange(self._oldest, self._next) % SLOTS
