"""TD3 (Fujimoto et al. 2018), as an off-policy algorithm of your own.

    python examples/td3.py

trains it on Pendulum. In a config it is `algorithm.name: examples/td3.py:TD3`. The replay buffer, n-step returns,
priorities, hindsight, checkpoints, evaluation and export all come with the base class.
"""

import torch

import simmaster


class TD3(simmaster.OffPolicyAlgorithm):
    actions = "continuous"

    # An annotated attribute is a new key of `algorithm:`.
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    actor_every: int = 2

    # One without an annotation is a new default for a key that every off-policy algorithm has.
    lr = 1e-3
    action_noise = 0.1
    target_every = 2

    @classmethod
    def policy_defaults(cls, keys):
        """The actor has no randomness of its own. It explores by `action_noise`."""
        return {"distribution": "deterministic"}

    def setup(self, policy):
        """With Box actions the policy has an actor and two critics, so one copy of it gives all three targets."""
        self.target = self.target_of(policy)

    def update(self, policy, batch):
        metrics = self.update_critics(policy, batch)
        if self.updates % self.actor_every == 0:
            metrics |= self.update_actor(policy, batch)
        return metrics

    def update_critics(self, policy, batch):
        """Both critics learn the lower of the targets' values, for a next action that is blurred by noise."""
        with torch.no_grad():
            action, _ = self.target.choose(batch.next_observation)
            noise = self.target_noise * self.noise(*action.shape)
            action = (action + noise.clamp(-self.target_noise_clip, self.target_noise_clip)).clamp(-1, 1)
            # `reward` and `discount` already allow for n-step returns, terminations and time limits.
            target = batch.reward + batch.discount * self.target.q_values(batch.next_observation, action).amin(0)
        values = policy.q_values(batch.observation, batch.action)  # [critic, rows]
        loss = batch.mean((values - target).square().sum(0))
        self.minimize(loss, policy.critics)
        batch.prioritize(values[0] - target)
        return {"critic_loss": loss, "q_mean": values.mean()}

    def update_actor(self, policy, batch):
        """The actor climbs the first critic, which `minimize` leaves alone."""
        action, _ = policy.choose(batch.observation)
        loss = -batch.mean(policy.q_values(batch.observation, action)[0])
        self.minimize(loss, policy.actor, policy.heads)
        return {"actor_loss": loss}


if __name__ == "__main__":
    config = {"env.id": "Pendulum-v1", "algorithm.name": TD3, "run.steps": 12_000, "eval": {}}
    summary = simmaster.train(config)
    print(f"TD3 scores {summary['eval_return_mean']:.0f} after {summary['steps']:,} steps.")
