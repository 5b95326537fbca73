"""`DeviceReplayBuffer`: a replay buffer whose observations, actions and infos stay on a tensor environment's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from simmaster.config.schema import MAX_CLIENTS
from simmaster.policy.cuda.staging import Staging
from simmaster.replay.buffer import NONE, SCALAR_BYTES, Numbers, ReplayBuffer, Transitions
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Arrays, Layout
from simmaster.spaces.leaves import leaves

_ON_DEVICE = ("observation", "next_observation", "action", "info/")


class _DeviceColumn:
    """A tensor that is read and written by row numbers from the host, as an array is."""

    def __init__(self, rows: int, like: Tensor, staging: Staging) -> None:
        self._tensor, self._staging = like.new_zeros(rows, *like.shape[1:]), staging
        self.shape = self._tensor.shape

    def take(self, rows: Numbers, axis: int) -> Tensor:
        return self._tensor.index_select(axis, self._staging.upload(rows))

    def __setitem__(self, rows: Numbers, values: Tensor | NDArray[Any] | int) -> None:
        if isinstance(values, int):
            self._tensor.index_fill_(0, self._staging.upload(rows), values)
        else:
            self._tensor.index_copy_(0, *self._staging.upload((rows, values)))


class DeviceReplayBuffer(ReplayBuffer):
    """Keeps only rewards, flags and links on the host, where rows are drawn. It stores each observation twice."""

    def __init__(self, spaces: Spaces, capacity: int, device: torch.device) -> None:
        super().__init__(spaces, capacity, {})
        self._leaves, self._frames, self._staging = {}, {}, Staging(device)
        self._paths = [leaf.path for leaf in leaves(spaces.observation)]
        self._latest_numbers = np.full(MAX_CLIENTS, NONE)

    def bytes_when_full(self, state_size: int) -> int:
        observation, action = (Layout(space, "").row_bytes for space in self._spaces)
        return self.capacity * (2 * observation + action + SCALAR_BYTES)

    def add(self, steps: Transitions) -> None:
        """Store steps that are in the order of their `count`. Those with one count are by different copies."""
        columns = {name: getattr(steps, name) for name in ("action", "reward", "terminated", "truncated")}
        for name in ("observation", "next_observation"):
            columns |= {name + path: part for path, part in getattr(steps, name).items()}
        columns |= {f"info/{key}": column for key, column in steps.info.items()}
        self._allocate(columns)
        starts = np.flatnonzero(np.diff(steps.count, prepend=-1)).tolist()
        for rows in map(slice, starts, [*starts[1:], len(steps.count)]):
            copies = steps.client[rows]
            numbers = self.end + np.arange(len(copies))
            self.end += len(copies)
            self.oldest = max(self.oldest, self.end - self.capacity)
            previous = self._latest_numbers[copies]
            previous[steps.first[rows] | (previous < self.oldest)] = NONE
            self._latest_numbers[copies] = numbers
            links = {"previous": previous, "following": np.full(len(copies), NONE)}
            self._write({name: column[rows] for name, column in columns.items()} | links, len(copies))
            self._columns["following"][previous[previous != NONE] % self.capacity] = numbers[previous != NONE]

    def observations(self, numbers: Numbers, following: bool = False, paths: Sequence[str] = ()) -> Arrays:
        name = "next_observation" if following else "observation"
        return {path: self.column(name + path, numbers) for path in paths or self._paths}

    def export(self, first: int) -> Arrays:
        part = super().export(first)
        return part | self._staging.download({name: part[name] for name in part if name.startswith(_ON_DEVICE)})  # type: ignore[no-any-return]

    def _new_column(self, name: str, like: Any) -> Any:
        if not name.startswith(_ON_DEVICE):
            return super()._new_column(name, like)
        return _DeviceColumn(self.capacity, self._staging.upload(like[:1]), self._staging)
