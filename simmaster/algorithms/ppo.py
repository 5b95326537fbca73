"""Proximal policy optimisation (Schulman et al. 2017)."""

import torch
from torch import Tensor

from simmaster.algorithms.algorithm import LARGEST_LOG_RATIO, Algorithm, Loss
from simmaster.algorithms.minibatch import Minibatch, Steps
from simmaster.algorithms.returns import gae
from simmaster.config.algorithms import PPOConfig
from simmaster.policy.policy import Policy


class PPO(Algorithm):
    """PPO's clipped objective. The ratio is to the behaviour policy, so clipping also limits the effect of lag."""

    _keys = PPOConfig
    gae_lambda: float
    clip: float

    def targets(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """GAE from the acting policy's values, with the advantages standardised over the batch."""
        advantages = gae(steps.reward, steps.value, steps.next_value, *self.discounts(steps), self.gae_lambda)
        deviation, mean = torch.std_mean(advantages[steps.valid].double(), correction=0)
        return ((advantages - mean) / deviation.where(deviation > 0, 1)).float(), advantages + steps.value

    def loss(self, policy: Policy, batch: Minibatch) -> Loss:
        """Return the clipped surrogate loss, with the value loss and the entropy bonus."""
        ratio = (batch.now.log_prob - batch.log_prob).clamp(max=LARGEST_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        policy_loss = -batch.mean(torch.minimum(ratio * batch.advantage, clipped * batch.advantage))
        loss, metrics = self.actor_critic_loss(batch, policy_loss, batch.returns)
        return loss, {**metrics, "clip_fraction": batch.mean((ratio != clipped).float())}
