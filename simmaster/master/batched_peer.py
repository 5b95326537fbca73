"""A simulator that speaks the batched form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.errors import brief
from simmaster.master.batch import Batch, Episode
from simmaster.master.peer import NotOwed, Numbers, Peer
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.infos import InfoColumns, numbers_in
from simmaster.wire.layout import Arrays, Layout
from simmaster.wire.masks import MaskLayout
from simmaster.wire.spaces import SpaceError, Spaces


@dataclass
class _Group:
    clients: Numbers
    serials: Numbers
    action: Arrays
    owed: NDArray[np.bool_]
    between: NDArray[np.bool_]
    """The client has no episode under way, so its next state must begin one."""
    sequence: int = -1
    waited: float = 0.0
    """Since its latest states."""
    stepping: bool = False
    """Its actions have been sent, and its next states have not come."""


class BatchedPeer(Peer):
    """Checks each group's states, and gathers its actions until all are there."""

    def __init__(
        self,
        name: bytes,
        incarnation: int,
        spaces: Spaces,
        groups: Sequence[tuple[Numbers, Numbers]],
        infos: InfoColumns,
    ):
        super().__init__(name, np.concatenate([clients for clients, _ in groups]))
        self.incarnation, self._infos = incarnation, infos
        self.new_params: dict[str, Any] = {}
        """To go with its next actions."""
        self._observations = Layout(spaces.observation, "observation")
        self._actions = Layout(spaces.action, "action")
        self._masks = MaskLayout(spaces)
        self._groups = [
            _Group(
                clients,
                serials,
                self._actions.zeros(len(clients)),
                np.zeros_like(clients, bool),
                np.ones_like(clients, bool),
            )
            for clients, serials in groups
        ]

    @property
    def awaited(self) -> bool:
        """Also before its first states."""
        return any(group.stepping or group.sequence < 0 for group in self._groups)

    @property
    def steps(self) -> int:
        """The most that any of its clients has taken."""
        return max(group.sequence for group in self._groups)

    def overlooked(self, seconds: float, patience: float) -> list[int]:
        """Each group has its own wait: another's traffic must not hide one that is stuck."""
        clients = []
        for group in self._groups:
            group.waited += seconds
            if group.waited - seconds < patience <= group.waited:
                clients += group.clients[group.owed].tolist()
        return clients

    def receive(self, states: messages.Pulse) -> Batch | None:
        """Check a group's states against what it declared and where it stands, and make them a batch."""
        if not isinstance(states, messages.States):
            self.quiet_seconds = None
            return None
        if not 0 <= states.group < len(self._groups):
            raise WireError(f"there is no group {states.group}")
        group = self._groups[states.group]
        if states.sequence != group.sequence + 1 or group.owed.any():
            raise WireError(f"group {states.group} sent states {states.sequence} out of turn")
        batch = self._to_batch(group, states)
        if (batch.acted == group.between).any():
            raise WireError("a client with no episode under way must begin one and end none, and no other client may")
        if not batch.needs_action.any():
            raise WireError("every client has ended an episode, so they must begin their next ones in the same states")
        group.sequence, group.stepping, self.quiet_seconds = states.sequence, False, None
        group.owed[:], group.between, group.waited = batch.needs_action, ~batch.needs_action, 0.0
        self.busy_seconds += states.seconds if 0 < states.seconds < 1e9 else 0.0
        return batch

    def answer(self, group: int, rows: Numbers, action: Arrays) -> bytes | None:
        """See `Peer`. Actions that do not fit the space are a `SpaceError`."""
        if not self._groups[group].owed[rows].all():
            raise NotOwed
        self._actions.write_rows(self._groups[group].action, rows, action)
        return self._settle(group, rows)

    def answer_one(self, group: int, row: int, action: object) -> bytes | None:
        """See `answer`."""
        if not self._groups[group].owed[row]:
            raise NotOwed
        self._actions.write(self._groups[group].action, row, action)
        return self._settle(group, row)

    def _settle(self, index: int, rows: Numbers | int) -> bytes | None:
        group = self._groups[index]
        group.owed[rows] = False
        if group.owed.any():
            return None
        self._actions.check(group.action, len(group.clients))
        group.stepping, self.quiet_seconds = True, None
        params, self.new_params = self.new_params, {}
        return messages.encode(messages.Actions(self.incarnation, index, group.sequence, group.action, params))

    def _to_batch(self, group: _Group, states: messages.States) -> Batch:
        size, reward, flags = len(group.clients), states.reward, states.flags
        if reward.shape != (size,) or reward.dtype != np.float32 or not np.abs(reward).max() <= messages.MAX_REWARD:
            raise WireError(f"the rewards are not {size} finite float32 numbers within ±{messages.MAX_REWARD:g}")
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
            needs_action=(flags & messages.FIRST > 0) | (flags & messages.ENDED == 0),
            info=states.info or None,
            episodes=tuple(_episode(group, record) for record in states.episodes),
        )
        try:
            self._observations.check(states.observation, size)
            self._infos.check(states.info, size)
            if (mask := states.action_mask).size:
                if mask.shape != (size, self._masks.width) or mask.dtype != bool:
                    raise WireError(f"the action mask is not bool{[size, self._masks.width]}")
                batch.action_mask = mask
            self._masks.check(batch.action_mask, states.observation, batch.needs_action)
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
        case [int(row), float(score) | int(score), int(length), *info] if len(info) < 2:
            if 0 <= row < len(group.clients) and abs(score) < 1e30 and length > 0:
                return Episode(int(group.clients[int(row)]), float(score), length, numbers_in(info[0]) if info else {})
    raise WireError(f"{brief(record)} is not an episode's [row, return, length]")
