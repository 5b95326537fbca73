"""What the learner asks of an algorithm, and the minibatch that it gives it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from simmaster.config.algorithms import AlgorithmConfig
from simmaster.learn.returns import gae
from simmaster.policy.policy import Evaluation, Policy
from simmaster.policy.tensors import Tensors

LARGEST_LOG_RATIO = 20.0  # Beyond this, only overflow is left to gain.


@dataclass(frozen=True)
class Steps:
    """The columns of `Segments` as tensors, [time, segment, ...]."""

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


@dataclass(frozen=True)
class Minibatch(Steps):
    """Some of a batch's steps, with the algorithm's targets.

    Unless the policy is recurrent or the algorithm asks for whole segments, steps come shuffled,
    as segments of length 1.
    """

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

    whole_segments = False
    """Whether the loss needs consecutive steps."""

    def __init__(self, settings: AlgorithmConfig) -> None:
        super().__init__()
        self.settings = settings

    def targets(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Advantages and returns for a whole batch, worked out once. By default, n-step ones to each segment's end."""
        advantages = gae(steps.reward, steps.value, steps.next_value, *self.discounts(steps), lam=1.0)
        return advantages, advantages + steps.value

    @abstractmethod
    def loss(self, policy: Policy, batch: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The scalar to minimise, and scalars to report."""

    def discounts(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Each step's discount, and whether the next row carries on its episode."""
        followed = torch.cat([steps.valid[1:], torch.zeros_like(steps.valid[:1])])
        return self.settings.gamma * ~steps.terminated, followed & ~(steps.terminated | steps.truncated)

    def actor_critic_loss(
        self, policy: Policy, batch: Minibatch, now: Evaluation, policy_loss: Tensor, returns: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`policy_loss`, plus the value's squared error from `returns`, less an entropy bonus."""
        value_loss = batch.mean(((now.value - returns) * policy.returns.scale).square())
        entropy = batch.mean(now.entropy)
        log_ratio = (now.log_prob.detach() - batch.log_prob).clamp(max=LARGEST_LOG_RATIO)
        approx_kl = batch.mean(log_ratio.expm1() - log_ratio)
        loss = policy_loss + self.settings.value_coef * value_loss - self.settings.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "approx_kl": approx_kl}
