"""What the learner asks of an algorithm, and the minibatch that it gives it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.config.schema import PPOConfig
from simmaster.policy.policy import Evaluation, Policy
from simmaster.policy.tensors import Tensors
from simmaster.segments import Segments


@dataclass(frozen=True)
class Minibatch:
    """The columns of `Segments` as tensors, [time, segment, ...], with the algorithm's targets.

    Where steps can be learned from one by one, they come shuffled, as segments of length 1.
    """

    observation: Tensors
    action: Tensors
    action_mask: Tensor | None
    first: Tensor
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    log_prob: Tensor
    value: Tensor
    next_value: Tensor
    version: Tensor
    valid: Tensor
    state: Tensor
    advantage: Tensor
    returns: Tensor

    def evaluate(self, policy: Policy) -> Evaluation:
        """What the policy now makes of these steps."""
        return policy.evaluate(self.observation, self.state, self.first, self.action_mask, self.action)

    def mean(self, column: Tensor) -> Tensor:
        """The mean of a [time, segment] column over the valid rows."""
        return column.mean() if len(column) == 1 else (column * self.valid).sum() / self.valid.sum()


class Algorithm(nn.Module, ABC):
    """Targets and a loss. Any parameters of its own are trained and checkpointed with the policy's."""

    def __init__(self, settings: PPOConfig) -> None:
        super().__init__()
        self.settings = settings

    @abstractmethod
    def targets(self, segments: Segments) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """Advantages and returns, [time, segment], worked out once for each update."""

    @abstractmethod
    def loss(self, policy: Policy, batch: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The scalar to minimise, and scalars to report."""
