"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace."""

import torch

from simmaster.algorithms.algorithm import Algorithm, Loss
from simmaster.algorithms.minibatch import Minibatch
from simmaster.algorithms.returns import vtrace
from simmaster.config.algorithms import ImpalaConfig
from simmaster.policy.policy import Policy


class Impala(Algorithm):
    """Learns from whole segments, recomputing V-trace targets with the current policy at each gradient step."""

    _keys = ImpalaConfig
    rho_clip: float
    c_clip: float
    whole_segments = True

    def loss(self, policy: Policy, batch: Minibatch) -> Loss:
        """Return the policy-gradient loss on V-trace advantages, plus the value loss against V-trace returns."""
        now = batch.now
        with torch.no_grad():
            discounts, continues = self.discounts(batch)
            # Within an episode the next row has a fresh value. At its end, or the segment's, only the actor's is known.
            next_values = torch.where(continues, now.value.roll(-1, 0), batch.next_value)
            ratios = (now.log_prob - batch.log_prob).exp()
            clips = self.rho_clip, self.c_clip
            returns, advantages = vtrace(batch.reward, now.value, next_values, discounts, continues, ratios, *clips)
        policy_loss = -batch.mean(now.log_prob * advantages * batch.return_scale)
        return self.actor_critic_loss(batch, policy_loss, returns)
