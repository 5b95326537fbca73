"""Batched A3C, as in tensorpack: n-step returns, with a clipped importance weight for the lag."""

from torch import Tensor

from simmaster.config.algorithms import BA3CConfig
from simmaster.learn.algorithm import Algorithm, Minibatch
from simmaster.policy.policy import Policy


class BA3C(Algorithm):
    """A step's return runs to the end of its segment, so `segment_steps` is the n."""

    settings: BA3CConfig

    def loss(self, policy: Policy, batch: Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        """−ρ·log π(a)·(R − V), where neither ρ nor the advantage carries a gradient."""
        now = batch.evaluate(policy)
        rho = (now.log_prob.detach() - batch.log_prob).exp().clamp(max=self.settings.rho_clip)
        advantage = (batch.returns - now.value.detach()) * policy.returns.scale
        return self.actor_critic_loss(policy, batch, now, -batch.mean(rho * now.log_prob * advantage), batch.returns)
