"""`Sampler`: drawing n-step rows from the replay buffer, singly or as sequences, uniformly or by priority."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.config.off_policy import OffPolicyConfig
from simmaster.live import Live
from simmaster.replay.buffer import NONE, Numbers, ReplayBuffer, Transitions
from simmaster.replay.hindsight import Hindsight
from simmaster.replay.priorities import Priorities
from simmaster.segments import Column, Nest
from simmaster.spaces.layout import Arrays

_SHARE_OF_LARGEST = 0.9  # A sequence's error is mostly its largest, and otherwise its mean (Kapturowski et al. 2019).
_LEAST_ERROR = 0.01  # As a share of the mean error, so that every step may be replayed whatever the units.


@dataclass(eq=False)
class ReplayColumns(Generic[Column, Nest]):
    """Replayed steps, one to a row. A row's target is `reward + discount * <the value of next_observation>`."""

    observation: Nest
    action_mask: Column | None
    """The legal actions, or None if there are no masks."""
    action: Column
    """The action's parts side by side: indices from 0, or numbers for which −1 to 1 spans the bounds."""
    reward: Column
    """The discounted sum of `n_step` rewards, or of as many as its episode has."""
    discount: Column
    """`gamma` to the power of those steps, or 0 if the episode terminated. A time limit does not make it 0."""
    next_observation: Nest
    """What those steps led to, which may be an episode's true last observation."""
    next_action_mask: Column | None
    info: dict[str, Column]
    """The entries in `env.info_keys`, from the info that came with the first reward."""
    weight: Column
    """The importance weight, whose mean is 1."""


class Sequences(NamedTuple, Generic[Column, Nest]):
    """Consecutive observations, each sequence of them from one episode, that a recurrent policy runs through."""

    observation: Nest
    """With a row for each time and sequence, in that order."""
    state: Column
    """The recurrent state that each sequence began with when it was played."""
    now: Column
    """Where each replayed row's observation is among them."""
    following: Column
    """Where its next observation is."""
    first: Column
    """False for each time and sequence, since no new episode begins in one."""


class ReplaySample(NamedTuple):
    columns: ReplayColumns[NDArray[Any], Arrays]
    sequences: Sequences[NDArray[Any], Arrays] | None
    numbers: Numbers
    """Each row's first step."""
    groups: Numbers
    """Each row's sequence, or else its own index. A group has one priority."""


class Sampler(Live):
    """Adds steps to a replay buffer and draws from it, as resolved `keys` say."""

    _live = ("buffer", "hindsight")

    def __init__(
        self, buffer: ReplayBuffer, keys: OffPolicyConfig, rng: np.random.Generator, hindsight: Hindsight | None = None
    ) -> None:
        self.buffer, self.hindsight, self._keys, self._rng = buffer, hindsight, keys, rng
        self._priorities = Priorities(buffer.capacity) if keys.prioritized else None
        self._highest_priority = 1.0

    def add(self, steps: Transitions) -> None:
        """Store steps. Until they have been replayed, they have the highest priority."""
        self.buffer.add(steps)
        if self._priorities is not None:
            self._priorities[self._newest_rows(len(steps.reward))] = self._highest_priority

    def rows(self, count: int, gamma: float, correction: float) -> ReplaySample:
        """Draw steps with replacement. `correction` is the exponent of the importance weights."""
        numbers, groups = self._draw(count), np.arange(count)
        return ReplaySample(
            self._columns(numbers, gamma, self._weights(numbers, groups, correction))[0], None, numbers, groups
        )

    def sequences(self, count: int, gamma: float, correction: float) -> ReplaySample:
        """Draw about `count` steps, as whole pieces of `sequence_steps` into which episodes are cut from their starts.

        The sequence of a piece runs from its burn-in to the next observation of its last row.
        """
        buffer, keys, length = self.buffer, self._keys, self._keys.sequence_steps
        drawn = self._draw(max(1, count // length))
        piece, place = np.divmod(buffer.column("age", drawn), length)
        starts = buffer.behind(drawn, place + keys.burn_in)
        chain = buffer.ahead(starts, keys.burn_in + length + int(keys.n_step) - 1)
        time, groups = np.nonzero((chain != NONE) & (buffer.column("age", chain) // length == piece))
        numbers = chain[time, groups]
        columns, taken = self._columns(numbers, gamma, self._weights(numbers, groups, correction))
        padded = np.maximum.accumulate(chain[: (time + taken).max()])  # Each sequence repeats its last step.
        first, rest = buffer.observations(starts), buffer.observations(padded.ravel(), following=True)
        observation = {path: np.concatenate([first[path], rest[path]]) for path in first}
        now = time * len(starts) + groups
        never = np.zeros((len(padded) + 1, len(starts)), bool)
        sequences = Sequences(observation, buffer.column("state", starts), now, now + taken * len(starts), never)
        return ReplaySample(columns, sequences, numbers, groups)

    def prioritize(self, sample: ReplaySample, errors: NDArray[np.float32]) -> None:
        """Set the priorities of a sample's steps from the sizes of their errors."""
        assert self._priorities is not None
        sizes, largest = np.abs(errors, dtype=np.float64), np.zeros(len(errors))
        np.maximum.at(largest, sample.groups, sizes)
        mixed = _SHARE_OF_LARGEST * largest[sample.groups] + (1 - _SHARE_OF_LARGEST) * _means(sizes, sample.groups)
        priorities = (mixed + _LEAST_ERROR * sizes.mean() + 1e-30) ** self._keys.priority_exponent
        priorities = priorities.astype(np.float32)  # As they are saved.
        self._priorities[sample.numbers % self.buffer.capacity] = priorities
        self._highest_priority = float(priorities.max())

    def saved_priorities(self) -> NDArray[np.float32]:
        """Return the steps' priorities, oldest first, and then the one that new steps get. It is empty if uniform."""
        if self._priorities is None or not len(self.buffer):
            return np.zeros(0, np.float32)
        return np.append(self._priorities[self._newest_rows(len(self.buffer))], self._highest_priority).astype(
            np.float32
        )

    def restore_priorities(self, saved: NDArray[np.float32]) -> None:
        """Give a restored buffer's steps what `saved_priorities` gave, or equal priorities if that is empty."""
        if self._priorities is not None and (size := len(self.buffer)):
            self._highest_priority = float(saved[-1]) if len(saved) else 1.0
            self._priorities[self._newest_rows(size)] = saved[-size - 1 : -1] if len(saved) else 1.0

    def _newest_rows(self, count: int) -> Numbers:
        buffer = self.buffer
        return np.arange(max(buffer.oldest, buffer.end - count), buffer.end) % buffer.capacity

    def _draw(self, count: int) -> Numbers:
        buffer = self.buffer
        if self._priorities is None:
            return self._rng.integers(buffer.oldest, buffer.end, count)
        return buffer.oldest + (self._priorities.draw(count, self._rng) - buffer.oldest) % buffer.capacity

    def _weights(self, numbers: Numbers, groups: Numbers, correction: float) -> NDArray[np.float32]:
        """Return each row's importance weight. A sequence is drawn by any of its steps, so its size counts too."""
        weights = 1 / np.bincount(groups)[groups]
        if self._priorities is not None:
            weights *= _means(self._priorities[numbers % self.buffer.capacity], groups) ** -correction
        return np.asarray(weights / weights.mean(), np.float32)

    def _columns(
        self, numbers: Numbers, gamma: float, weight: NDArray[np.float32]
    ) -> tuple[ReplayColumns[NDArray[Any], Arrays], Numbers]:
        """Return the n-step rows that begin at these steps, and how many steps each of them takes."""
        buffer, rows = self.buffer, np.arange(len(numbers))
        steps = buffer.ahead(numbers, int(self._keys.n_step))
        rewards, terminated = buffer.column("reward", steps), buffer.column("terminated", steps)
        relabelled = None if self.hindsight is None else self.hindsight.relabel(buffer, steps, self._rng)
        if relabelled is not None:
            rewards[:, relabelled.rows], terminated[:, relabelled.rows] = relabelled.rewards, relabelled.terminated
        counts = (steps != NONE) & (terminated.cumsum(0) - terminated == 0)  # No earlier step has terminated.
        taken = counts.sum(0)
        last = steps[taken - 1, rows]
        observation, next_observation = buffer.observations(numbers), buffer.observations(last, following=True)
        if relabelled is not None:
            for path, goal in relabelled.goals.items():
                observation[path][relabelled.rows] = next_observation[path][relabelled.rows] = goal
        powers = (gamma ** np.arange(len(steps) + 1)).astype(np.float32)
        columns = ReplayColumns(
            observation=observation,
            action_mask=buffer.masks(numbers),
            action=buffer.column("action", numbers),
            reward=(powers[:-1, None] * rewards * counts).sum(0),
            discount=powers[taken] * ~terminated[taken - 1, rows],
            next_observation=next_observation,
            next_action_mask=buffer.masks(last, following=True),
            info=buffer.infos(numbers),
            weight=weight,
        )
        return columns, taken


def _means(values: NDArray[np.float64], groups: Numbers) -> NDArray[np.float64]:
    """Return, for each value, the mean of its group."""
    return np.bincount(groups, values)[groups] / np.bincount(groups)[groups]
