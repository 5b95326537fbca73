"""Checking the rows that a simulator of the batched form reports."""

import numpy as np
from numpy.typing import NDArray

from simmaster.master.batch import Batch
from simmaster.master.peer import Numbers
from simmaster.wire import messages
from simmaster.wire.codec import WireError
from simmaster.wire.infos import InfoColumns
from simmaster.wire.layout import Layout
from simmaster.wire.masks import MaskLayout
from simmaster.wire.spaces import SpaceError, Spaces


class RowReader:
    """For one pair of spaces."""

    def __init__(self, spaces: Spaces, infos: InfoColumns) -> None:
        self._observations, self._masks = Layout(spaces.observation, "observation"), MaskLayout(spaces)
        self._infos = infos

    def read(self, rows: messages.Rows, clients: Numbers, serials: Numbers, between: NDArray[np.bool_]) -> Batch:
        """The rows of these clients, as a batch. Those that are `between` have no episode under way."""
        size, reward, flags = len(clients), rows.reward, rows.flags
        if reward.shape != (size,) or reward.dtype != np.float32 or not np.abs(reward).max() <= messages.MAX_REWARD:
            raise WireError(f"the rewards are not {size} finite float32 numbers within ±{messages.MAX_REWARD:g}")
        if flags.shape != (size,) or flags.dtype != np.uint8:
            raise WireError(f"the flags are not {size} uint8 numbers")
        batch = Batch(
            client=clients,
            _serial=serials,
            observation=rows.observation,
            reward=reward,
            first=flags & messages.FIRST > 0,
            terminated=flags & messages.TERMINATED > 0,
            truncated=flags & messages.TRUNCATED > 0,
            needs_action=messages.asking(flags),
            info=rows.info or None,
        )
        try:
            self._observations.check(rows.observation, size)
            self._infos.check(rows.info, size)
            if (mask := rows.action_mask).size:
                if mask.shape != (size, self._masks.width) or mask.dtype != bool:
                    raise WireError(f"the action mask is not bool{[size, self._masks.width]}")
                batch.action_mask = mask
            self._masks.check(batch.action_mask, rows.observation, batch.needs_action)
            if (ended := np.flatnonzero(flags & messages.ENDED)).size:
                self._observations.check(rows.final_observation, ended.size)
                batch.final_observation = self._observations.zeros(size)
                for path, array in rows.final_observation.items():
                    batch.final_observation[path][ended] = array
        except SpaceError as error:
            raise WireError(str(error)) from None
        if (batch.acted == between).any():
            raise WireError("a client with no episode under way must begin one and end none, and no other client may")
        return batch
