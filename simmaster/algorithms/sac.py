"""Soft actor-critic (Haarnoja et al. 2018), with the normalised, categorical critics of XQC (Palenicek et al. 2025)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from simmaster.algorithms.off_policy import Metrics, OffPolicyAlgorithm, ReplayBatch
from simmaster.algorithms.returns import project_onto_atoms
from simmaster.config.off_policy import SACConfig
from simmaster.policy.actor_and_q import ActorAndQ
from simmaster.spaces.nests import concatenate


class SAC(OffPolicyAlgorithm):
    """The critics learn the return plus an entropy bonus, and the actor maximises the lowest of their values.

    Values, and so the temperature, are in the critics' units: the return times `policy.returns.scale`.
    """

    _keys = SACConfig
    actions = "continuous"
    temperature: float
    entropy_per_dimension: float | None
    actor_every: int

    @classmethod
    def policy_defaults(cls, keys: SACConfig) -> dict[str, Any]:
        if keys.variant == "plain":
            return {}
        return {
            "network_kwargs": {"hidden": [128, 128], "layer_norm": True},
            "critics": {"normalization": "batch", "atoms": 101},
        }

    def setup(self, policy: ActorAndQ) -> None:
        self.target_critics = self.target_of(policy.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.temperature)))

    @property
    def is_actors_turn(self) -> bool:
        """Whether the current update trains the actor as well as the critics."""
        return self.updates % self.actor_every == 0

    def update(self, policy: ActorAndQ, batch: ReplayBatch) -> Metrics:
        metrics = self.update_critics(policy, batch)
        return {**metrics, **self.update_actor(policy, batch)} if self.is_actors_turn else metrics

    def update_critics(self, policy: ActorAndQ, batch: ReplayBatch) -> Metrics:
        critics, rows = policy.critics, len(batch.reward)
        with torch.no_grad():
            next_action, log_prob = policy.choose(batch.next_observation, self.noise(rows, policy.noise_size))
            reward = batch.reward * policy.returns.scale - batch.discount * self.current_temperature() * log_prob
        outputs, next_outputs = self._outputs(policy, batch, next_action)
        with torch.no_grad():
            next_value, lowest = critics.expectation(next_outputs).min(0)
            target = reward + batch.discount * next_value
        values = critics.expectation(outputs)
        if len(critics.atoms) == 1:
            losses = (values - target).square() / 2
        else:
            probabilities = next_outputs.softmax(2).take_along_dim(lowest[None, :, None], 0)[0]
            returns = reward[:, None] + batch.discount[:, None] * critics.atoms
            losses = -(project_onto_atoms(returns, probabilities, critics.atoms) * outputs.log_softmax(2)).sum(2)
        self.minimize(loss := batch.mean(losses.sum(0)), critics)
        critics.normalize_weights()
        batch.prioritize((values - target).abs().mean(0))
        return {"critic_loss": loss, "q_mean": values.mean() / policy.returns.scale}

    def update_actor(self, policy: ActorAndQ, batch: ReplayBatch) -> Metrics:
        temperature = self.current_temperature()
        action, log_prob = policy.choose(batch.observation, self.noise(len(batch.reward), policy.noise_size))
        value = policy.critics.expectation(policy.critics(batch.observation, action)).min(0).values
        self.minimize(loss := batch.mean(temperature * log_prob - value), policy.actor, policy.heads)
        entropy = -batch.mean(log_prob.detach())
        if self.entropy_per_dimension is not None:
            surplus = entropy - self.entropy_per_dimension * action.shape[1]
            self.minimize(self.log_temperature * surplus, self.log_temperature)
        return {"actor_loss": loss, "entropy": entropy, "temperature": temperature}

    def current_temperature(self) -> Tensor | float:
        return self.temperature if self.entropy_per_dimension is None else self.log_temperature.detach().exp()

    def _outputs(self, policy: ActorAndQ, batch: ReplayBatch, next_action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critics' outputs for the actions taken, and the target critics' for the next actions."""
        if not policy.critics.has_batch_norm:
            return policy.critics(batch.observation, batch.action), self.target_critics(
                batch.next_observation, next_action
            )
        # Both see both halves, so that they normalise by the same mixture of actions (Bhatt et al. 2024).
        both = concatenate([(batch.observation, batch.action), (batch.next_observation, next_action)], torch.cat)
        outputs, targets = (each(*both, training=True).chunk(2, 1) for each in (policy.critics, self.target_critics))
        return outputs[0], targets[1]
