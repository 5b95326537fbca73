"""`Algorithm`: the base class of on-policy algorithms (PPO, IMPALA, BA3C, the user's): targets and a loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from simmaster.algorithms.configured import Configured
from simmaster.algorithms.minibatch import Minibatch, Steps
from simmaster.algorithms.returns import gae
from simmaster.config.algorithms import GradientConfig, OnPolicyConfig
from simmaster.policy.policy import Policy

LARGEST_LOG_RATIO = 20.0  # A log probability ratio is clamped to this, so that its exponential cannot overflow.
Loss = tuple[Tensor, Mapping[str, Tensor | float]]


class Algorithm(Configured[OnPolicyConfig], ABC):
    """Defines targets and a loss. Parameters that `setup` adds are trained and checkpointed with the policy's.

    An annotated class attribute, such as `aux_coef: float = 0.5`, is a key of `algorithm:`. Every key is
    an attribute of the instance, and one with a schedule has its value for the current update.
    """

    whole_segments: ClassVar[bool] = False
    """Whether the loss needs consecutive steps."""
    needs_next_observation: ClassVar[bool] = False
    """Whether batches must have `next_observation`, which doubles the RAM that their observations take."""
    _keys: ClassVar[type[GradientConfig]] = OnPolicyConfig

    gamma: float
    entropy_coef: float
    value_coef: float

    def setup(self, policy: Policy) -> None:
        """Override this to create the algorithm's own modules and parameters. It runs once, before training."""

    def targets(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Return a batch's advantages and returns, once per update. The default is n-step, to each segment's end."""
        advantages = gae(steps.reward, steps.value, steps.next_value, *self.discounts(steps), lam=1.0)
        return advantages, advantages + steps.value

    @abstractmethod
    def loss(self, policy: Policy, batch: Minibatch) -> Loss:
        """Return the scalar to minimise, and a dict of scalars to report."""

    def discounts(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """Return `discounts` and `continues`, both [time, segment], as `gae` and `vtrace` take them.

        The discount is `gamma`, or 0 on termination; a truncated step keeps it, and so bootstraps. `continues` is
        false at the last step of a segment or of an episode, whether terminated or truncated.
        """
        followed = torch.cat([steps.valid[1:], torch.zeros_like(steps.valid[:1])])
        return self.gamma * ~steps.terminated, followed & ~(steps.terminated | steps.truncated)

    def actor_critic_loss(self, batch: Minibatch, policy_loss: Tensor, returns: Tensor) -> Loss:
        """Return `policy_loss` plus the weighted value loss against `returns`, minus an entropy bonus; and metrics."""
        value_loss = batch.mean(((batch.now.value - returns) * batch.return_scale).square())
        entropy = batch.mean(batch.now.entropy)
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
