"""`Segments`, the NumPy batch that a learner receives, and the dataclasses that declare a stored step's fields."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from simmaster.spaces.layout import Arrays
from simmaster.spaces.nests import map_arrays

Column = TypeVar("Column")
"""An array or a tensor."""
Nest = TypeVar("Nest")
"""The columns of an observation or an action."""


@dataclass(eq=False)
class ActionColumns(Generic[Column, Nest]):
    """The fields of a step that are known once its action is chosen: observation, action, value and so on."""

    observation: Nest
    """The observation, in the environment's own dtypes."""
    first: Column
    """Whether the observation begins an episode."""
    action_mask: Column | None
    """The legal actions, or None if no client has ever sent a mask."""
    action: Nest
    """The action as sampled, before it was scaled and clipped for the environment."""
    log_prob: Column
    """The action's log-probability under the policy that chose it."""
    value: Column
    """That policy's value of the observation, in units of the return."""
    version: Column
    """The number of updates that policy had had. With a replay buffer it rises by 1 for each batch."""
    origin: Any = dataclasses.field(default=None, kw_only=True)
    """The client, and how many steps it had begun. None unless the step is for a replay buffer."""


@dataclass(eq=False)
class OutcomeColumns(Generic[Column]):
    """The fields of a step that are known once the environment has stepped: reward, done flags and so on."""

    reward: Column
    terminated: Column
    truncated: Column
    info: dict[str, Column]
    """The entries in `env.info_keys`, from the info that came with the reward. They are 0 where it lacked them."""
    next_value: Column
    """The value to bootstrap from: the next observation's, which after a time limit is the true final one."""
    next_observation: Any = dataclasses.field(default=None, kw_only=True)
    """What the action led to, which is an ended episode's last observation. None unless the algorithm asks for it."""
    next_action_mask: Any = dataclasses.field(default=None, kw_only=True)
    """The mask that came with the reward. None unless the step is for a replay buffer, and there are masks."""


@dataclass(eq=False)
class StepColumns(OutcomeColumns[Column], ActionColumns[Column, Nest]):
    """Whole steps: an observation, the action taken on it, and what followed."""


@dataclass(eq=False)
class SegmentColumns(StepColumns[Column, Nest]):
    """Segments side by side, as [time, segment, ...]. A segment is one client's consecutive steps, across episodes."""

    valid: Column
    """False for the rows that pad a segment which was closed early, or that a tensor environment spent on a reset.
    Their numbers are finite and mean nothing."""
    state: Column
    """The recurrent state before each segment's first step, as [segment, state size]."""


STEP_COLUMNS = [field.name for field in dataclasses.fields(StepColumns)]


@dataclass(eq=False)
class Segments(SegmentColumns[NDArray[Any], Arrays]):
    """A batch for the learner, as NumPy arrays, or as tensors if a tensor environment gave them.

    Observations and actions are flat dicts, keyed by path in the space.
    """

    @property
    def rows(self) -> int:
        """The number of steps, not counting padding."""
        return int(self.valid.sum())

    def select(self, keep: NDArray[np.bool_]) -> "Segments":
        """Return the segments where `keep` is true."""
        if keep.all():
            return self
        columns = map_arrays(lambda column: column[:, keep], vars(self) | {"state": None})
        return Segments(**columns | {"state": self.state[keep]})
