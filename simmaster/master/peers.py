"""The far end of one DEALER: its clients, what it has asked, and what it is owed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.master.batch import Batch, Episode
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.layout import Arrays, Layout
from simmaster.wire.spaces import SpaceError, Spaces

Numbers = NDArray[np.int64]


@dataclass
class _Group:
    clients: Numbers
    serials: Numbers
    action: Arrays
    owed: NDArray[np.bool_]
    sequence: int = -1
    stepping: bool = False
    """Its actions have been sent, and its next states have not come."""


class BatchedPeer:
    """A simulator that speaks the batched form. It gathers each group's actions until all are there."""

    def __init__(self, name: bytes, incarnation: int, spaces: Spaces, groups: Sequence[tuple[Numbers, Numbers]]):
        self.name, self.incarnation, self.spaces = name, incarnation, spaces
        self.clients = np.concatenate([clients for clients, _ in groups])
        self.busy_seconds = 0.0
        """The time that it has spent stepping."""
        self.silent_seconds: float | None = None
        """How long it has kept the master waiting. None if either side has spoken since the last count."""
        self._observations = Layout(spaces.observation, "observation")
        self._actions = Layout(spaces.action, "action")
        self._groups = [
            _Group(clients, serials, self._actions.zeros(len(clients)), np.zeros(len(clients), bool))
            for clients, serials in groups
        ]

    @property
    def awaited(self) -> bool:
        """Whether the master is waiting for this simulator, rather than the other way round."""
        return any(group.stepping or group.sequence < 0 for group in self._groups)

    def receive(self, states: messages.States) -> Batch:
        """Check a group's states against what it declared and where it stands, and make them a batch."""
        if not 0 <= states.group < len(self._groups):
            raise WireError(f"there is no group {states.group}")
        group = self._groups[states.group]
        if states.sequence != group.sequence + 1 or group.owed.any():
            raise WireError(f"group {states.group} sent states {states.sequence} out of turn")
        batch = self._to_batch(group, states)
        if states.sequence == 0 and batch.acted.any():
            raise WireError("a group's first states must each begin an episode, and end none")
        if states.sequence > 0 and (batch.first != batch.ended).any():
            raise WireError("an episode must begin exactly where one ends")
        group.sequence, group.stepping = states.sequence, False
        group.owed[:] = True
        self.busy_seconds += states.seconds if 0 < states.seconds < math.inf else 0.0
        return batch

    def answer(self, index: int, rows: Numbers, action: Arrays) -> bytes | None:
        """Note the actions for some rows of a group. Gives the message to send once every row has one."""
        group = self._groups[index]
        if not group.owed[rows].all():
            raise ValueError(f"a client of {brief(self.name)} was answered twice")
        for path, gathered in group.action.items():
            gathered[rows] = action[path]
        group.owed[rows] = False
        if group.owed.any():
            return None
        group.stepping, self.silent_seconds = True, None
        return messages.encode(messages.Actions(self.incarnation, index, group.sequence, group.action))

    def _to_batch(self, group: _Group, states: messages.States) -> Batch:
        size, reward, flags = len(group.clients), states.reward, states.flags
        if reward.shape != (size,) or reward.dtype != np.float32 or not np.isfinite(reward).all():
            raise WireError(f"the rewards are not {size} finite float32 numbers")
        if flags.shape != (size,) or flags.dtype != np.uint8:
            raise WireError(f"the flags are not {size} uint8 numbers")
        batch = Batch(
            client=group.clients,
            serial=group.serials,
            observation=states.observation,
            reward=reward,
            first=flags & messages.FIRST > 0,
            terminated=flags & messages.TERMINATED > 0,
            truncated=flags & messages.TRUNCATED > 0,
            needs_action=np.ones(size, bool),
            episodes=tuple(_episode(group, record) for record in states.episodes),
        )
        try:
            self._observations.check(states.observation, size)
            if (ended := np.flatnonzero(flags & messages.ENDED)).size:
                self._observations.check(states.final_observation, ended.size)
                batch.final_observation = self._observations.zeros(size)
                for path, rows in states.final_observation.items():
                    batch.final_observation[path][ended] = rows
        except SpaceError as error:
            raise WireError(str(error)) from None
        return batch


def _episode(group: _Group, record: object) -> Episode:
    match record:
        case [int(row), float(score) | int(score), int(length)]:
            if 0 <= row < len(group.clients) and math.isfinite(score) and length > 0:
                return Episode(int(group.clients[int(row)]), float(score), length)
    raise WireError(f"{brief(record)} is not an episode's [row, return, length]")
