"""`SharedFrames`: one array of the replay buffer's observations, in which steps share the frames that they repeat."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simmaster.envs.stacks import Stack
from simmaster.spaces.leaves import Leaf

Slots = NDArray[np.int32]

SPARE_FRAMES = 1 / 16
"""Frames for each step beyond its one new one, since an episode's first observation is new too."""


class SharedFrames:
    """A pool of frames. An observation is a slot in it for each frame of its `stack`, which may be of one frame.

    Frames are shared only if they are equal to the byte, so a wrong `stack` costs RAM and changes no observation.
    The pool starts with room for `steps` and grows if need be. Room that has never been used takes no RAM.
    """

    def __init__(self, leaf: Leaf, stack: Stack, steps: int) -> None:
        self.stack, self._leaf, self._steps = stack, leaf, steps
        self._pool = np.empty((0, stack.before * stack.after), leaf.dtype)
        self._last_user = np.empty(0, np.int64)  # The number of the latest step that has each frame.
        self._free: list[int] = []
        self._used = 0

    def split(self, observations: NDArray[Any]) -> NDArray[Any]:
        """Arrange observations as [rows, frame, numbers]."""
        rows = observations.astype(self._leaf.dtype, copy=False).reshape(-1, *self.stack)
        return np.ascontiguousarray(rows.swapaxes(1, 2)).reshape(len(rows), self.stack.frames, -1)

    def store(self, frames: Sequence[NDArray[Any]], known: Sequence[int], step: int) -> list[int]:
        """Return a slot for each of a step's frames: that of an equal one among them or in `known`, or a new one."""
        slots, seen = [], {self._pool[slot].tobytes(): slot for slot in known}
        for frame in frames:
            if (slot := seen.get(data := frame.tobytes())) is None:
                slot = seen[data] = self._take_slot()
                self._pool[slot] = frame
            self._last_user[slot] = step
            slots.append(slot)
        return slots

    def release(self, slots: Sequence[int], step: int) -> None:
        """Free those of a forgotten step's frames that no later step has."""
        self._free += {slot for slot in slots if self._last_user[slot] == step}

    def read(self, slots: Slots) -> NDArray[Any]:
        """Return the observations that [rows, frame] slots stand for."""
        observations = np.empty((len(slots), *self.stack), self._leaf.dtype)
        for frame, column in enumerate(slots.T):
            observations[:, :, frame] = self._pool.take(column, 0).reshape(-1, self.stack.before, self.stack.after)
        return observations.reshape(-1, *self._leaf.shape)

    def export(self, slots: Slots) -> tuple[NDArray[Any], Slots]:
        """Copy the frames in `slots`, each once. Return them, and their indices in the shape of `slots`."""
        distinct, indices = np.unique(slots, return_inverse=True)
        return self._pool[distinct], indices.reshape(slots.shape).astype(np.int32)

    def restore(self, frames: NDArray[Any], indices: Slots, steps: NDArray[np.int64]) -> Slots:
        """Store what `export` gave, for the steps with these rising numbers, and return their slots."""
        distinct, places = np.unique(indices, return_inverse=True)
        new = np.array([self._take_slot() for _ in distinct], np.int32)
        slots = new[places].reshape(len(steps), -1)
        self._pool[new], self._last_user[new] = frames[distinct], -1
        np.maximum.at(self._last_user, slots, steps[:, None])
        return slots

    def _take_slot(self) -> int:
        if self._free:
            return self._free.pop()
        if self._used == len(self._pool):
            self._grow()
        self._used += 1
        return self._used - 1

    def _grow(self) -> None:
        size, width = round((1 + SPARE_FRAMES) * max(self._steps, self._used)) + 64, self._pool.shape[1]
        if self._used:  # In place, since a copy would need twice the RAM. No view of the pool outlives a call.
            self._pool.resize((size, width), refcheck=False)
        else:
            self._pool = np.empty((size, width), self._pool.dtype)
        self._last_user = np.concatenate([self._last_user, np.empty(size - self._used, np.int64)])
