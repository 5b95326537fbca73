"""Batched A3C, as in tensorpack: n-step returns, with a clipped importance weight to correct for policy lag."""

from simmaster.algorithms.algorithm import Algorithm, Loss
from simmaster.algorithms.minibatch import Minibatch
from simmaster.config.algorithms import BA3CConfig
from simmaster.policy.policy import Policy


class BA3C(Algorithm):
    """An actor-critic on n-step returns. Each runs to the end of its segment, so `segment_steps` is the n."""

    _keys = BA3CConfig
    rho_clip: float

    def loss(self, policy: Policy, batch: Minibatch) -> Loss:
        """Minimise −ρ·log π(a)·(R − V), where neither ρ nor the advantage carries a gradient."""
        now = batch.now
        rho = (now.log_prob.detach() - batch.log_prob).exp().clamp(max=self.rho_clip)
        advantage = (batch.returns - now.value.detach()) * batch.return_scale
        return self.actor_critic_loss(batch, -batch.mean(rho * now.log_prob * advantage), batch.returns)
