"""Segments: what the memory hands to a learner."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Segments:
    """Runs of consecutive steps, each from one client. Columns are [time, segment, ...] unless noted.

    Row t holds an observation, the action taken on it and what followed. A segment may span episodes.
    One that was closed early is padded at its end with rows that are not `valid`: their numbers are
    finite and mean nothing.
    """

    observation: dict[str, NDArray[Any]]
    """By path, in the environment's own dtype."""
    action: dict[str, NDArray[Any]]
    """By path, as sampled: before the shift, scale and clip that make it the environment's action."""
    action_mask: NDArray[np.bool_] | None
    """The legal actions, or None if no client has ever sent a mask."""
    info: dict[str, NDArray[np.float32]]
    """The entries in `env.info_keys`, from the info that came with the reward; 0 where it lacked them."""
    first: NDArray[np.bool_]
    """The observation begins an episode."""
    reward: NDArray[np.float32]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    log_prob: NDArray[np.float32]
    """Of the action, under the policy that chose it."""
    value: NDArray[np.float32]
    """Of the observation, by the policy that acted, in units of the return."""
    next_value: NDArray[np.float32]
    """What to bootstrap from: the value of the next observation, which after a time limit is the true final one."""
    version: NDArray[np.int64]
    """How many updates the acting policy had had."""
    valid: NDArray[np.bool_]
    state: NDArray[np.float32]
    """[segment, state size]: the recurrent state before the first row. Empty for a feed-forward policy."""
    policy: str = "default"
    """The name of the policy that acted."""

    @property
    def rows(self) -> int:
        """The number of valid rows."""
        return int(np.count_nonzero(self.valid))

    def select(self, keep: NDArray[np.bool_]) -> "Segments":
        """The segments where `keep` is true."""
        if keep.all():
            return self

        def pick(column: Any) -> Any:
            if isinstance(column, dict):
                return {path: array[:, keep] for path, array in column.items()}
            return column[:, keep] if isinstance(column, np.ndarray) else column

        return Segments(**{k: v[keep] if k == "state" else pick(v) for k, v in vars(self).items()})
