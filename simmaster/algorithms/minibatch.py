"""`Steps` and `Minibatch`: the tensors given to an algorithm's `targets` and `loss` (see `docs/extending.md`)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from simmaster.policy.policy import Evaluation, Policy
from simmaster.policy.tensors import Tensors
from simmaster.segments import SegmentColumns
from simmaster.spaces.leaves import by_path
from simmaster.spaces.nests import map_arrays


class InfoEntries(Tensors):
    """A batch's `info`, which explains a missing key."""

    def __missing__(self, key: str) -> Tensor:
        raise KeyError(f"{key!r} is not in env.info_keys, which is {list(self)}")


@dataclass(eq=False)
class Steps(SegmentColumns[Tensor, Any]):
    """A batch of segments as tensors, [time, segment, ...]. Observations and actions are nested as their spaces are."""

    def __post_init__(self) -> None:
        self.info = InfoEntries(self.info)

    def evaluate(self, policy: Policy, observation: Any = None) -> Evaluation:
        """Return `policy`'s log-probabilities, entropies and values here. `observation` replaces the stored ones."""
        seen = by_path(policy.spaces.observation, self.observation if observation is None else observation)
        action = by_path(policy.spaces.action, self.action)
        return policy.evaluate(seen, self.state, self.first, self.action_mask, action)

    def mean(self, column: Tensor) -> Tensor:
        """Average a [time, segment] tensor over the steps that are not padding. Any other shape is a `ValueError`."""
        check_one_for_each_row("mean", column, self.valid)
        return column.mean() if len(self.valid) == 1 else column.where(self.valid, 0).sum() / self.valid.sum()


@dataclass(eq=False)
class StepsWithTargets(Steps):
    """A batch of segments, with the advantages and returns that `Algorithm.targets` has computed for it."""

    advantage: Tensor
    returns: Tensor


@dataclass(eq=False)
class Minibatch(StepsWithTargets):
    """The steps for one gradient step, with their targets and the current policy's evaluation of them.

    Unless the policy is recurrent or the algorithm asks for whole segments, steps come shuffled,
    as segments of length 1.
    """

    return_scale: Tensor
    """The factor that brings a value or an advantage near unit size."""
    now: Evaluation

    @property
    def features(self) -> Any:
        """The input of the action heads, with its gradient."""
        return self.now.features


def check_one_for_each_row(method: str, column: Tensor, like: Tensor) -> None:
    """Raise a `ValueError` that names a batch's `method`, unless `column` has the shape of `like`."""
    if column.shape != like.shape:
        raise ValueError(
            f"{method} takes one number for each row, {list(like.shape)}, not {list(column.shape)}. "
            "Squeeze a head's output before you subtract, and sum over any other axes."
        )


# Only the learner needs the functions below. As methods they would clutter the batches that users are given.


def select_segments(batch: StepsWithTargets, index: Tensor) -> StepsWithTargets:
    """Copy a batch's segments at these indices."""
    return _map_columns(batch, lambda column: column.index_select(1, index), batch.state.index_select(0, index))


def as_rows(batch: StepsWithTargets) -> StepsWithTargets:
    """Reshape a batch to [1, steps, ...], dropping the padding. If there is none, nothing is copied."""
    valid = batch.valid
    no_state, padded = batch.state.new_zeros(int(valid.sum()), 0), not valid.all()
    return _map_columns(batch, lambda c: (c[valid] if padded else c.flatten(0, 1)).unsqueeze(0), no_state)


def _map_columns(batch: StepsWithTargets, function: Callable[[Tensor], Tensor], state: Tensor) -> StepsWithTargets:
    """Apply `function` to every [time, segment, ...] column, and replace the recurrent state."""
    return StepsWithTargets(**map_arrays(function, vars(batch) | {"state": None}) | {"state": state})
