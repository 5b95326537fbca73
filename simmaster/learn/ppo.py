"""Proximal policy optimisation (Schulman et al. 2017)."""

import numpy as np
import torch
from torch import Tensor

from simmaster.learn.algorithm import Algorithm, Minibatch
from simmaster.learn.returns import Floats, gae
from simmaster.policy.policy import Policy
from simmaster.segments import Segments


class PPO(Algorithm):
    """The clipped objective. Its ratio is to the policy that acted, so the clip bounds the effect of lag too."""

    def targets(self, segments: Segments) -> tuple[Floats, Floats]:
        """GAE from the acting policy's values, with the advantages standardised over the batch."""
        discounts = np.float32(self.settings.gamma) * ~segments.terminated
        continues = ~(segments.terminated | segments.truncated)
        continues[:-1] &= segments.valid[1:]
        advantages = gae(
            segments.reward, segments.value, segments.next_value, discounts, continues, self.settings.gae_lambda
        )
        valid = advantages[segments.valid].astype(np.float64)
        return (advantages - valid.mean()) / (valid.std() + 1e-8), advantages + segments.value

    def loss(self, policy: Policy, batch: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """The clipped surrogate, the value's squared error and an entropy bonus."""
        settings = self.settings
        now = batch.evaluate(policy)
        log_ratio = now.log_prob - batch.log_prob
        ratio = log_ratio.clamp(max=20).exp()  # Past e²⁰ only overflow is left to gain.
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        policy_loss = -batch.mean(torch.minimum(ratio * batch.advantage, clipped * batch.advantage))
        value_loss = batch.mean(((now.value - batch.returns) * policy.returns.scale).square())
        entropy = batch.mean(now.entropy)
        with torch.no_grad():
            approx_kl = batch.mean(ratio - 1 - log_ratio)
            clip_fraction = batch.mean((ratio != clipped).float())
        loss = policy_loss + settings.value_coef * value_loss - settings.entropy_coef * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": approx_kl,
            "clip_fraction": clip_fraction,
        }
