"""Deep Q-learning (Mnih et al. 2015), with double Q-learning's target (van Hasselt et al. 2016)."""

from typing import Any

import torch

from simmaster.algorithms.off_policy import Metrics, OffPolicyAlgorithm, ReplayBatch
from simmaster.config.off_policy import DQNConfig
from simmaster.policy.q_network import QNetwork


class DQN(OffPolicyAlgorithm):
    """The Q-network picks the best legal next action, and its target network values that.

    The loss is the squared error. Huber's would learn something nearer the median of the returns than their mean.
    """

    _keys = DQNConfig
    actions = "discrete"

    @classmethod
    def policy_defaults(cls, keys: DQNConfig) -> dict[str, Any]:
        return {"network_kwargs": {"hidden": [128, 128], "layer_norm": True}}

    def setup(self, policy: QNetwork) -> None:
        self.target = self.target_of(policy)

    def update(self, policy: QNetwork, batch: ReplayBatch) -> Metrics:
        with torch.no_grad():
            best = policy.greedy(batch.encode(policy, following=True), batch.next_action_mask)
            target = batch.reward + batch.discount * policy.value_of(batch.encode(self.target, following=True), best)
        values = policy.value_of(batch.encode(policy), batch.action)
        errors = (values - target) * policy.returns.scale
        self.minimize(loss := batch.mean(errors.square() / 2), policy)
        batch.prioritize(errors)
        return {"q_loss": loss, "q_mean": values.mean()}
