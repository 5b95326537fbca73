"""Random network distillation (Burda et al. 2019): PPO with a bonus for reaching states that it has seldom seen.

    python examples/rnd.py            # It finds the end of the corridor.
    python examples/rnd.py --without  # It never sees a reward.

From the command line: algorithm.name=examples/rnd.py:RND algorithm.bonus_coef=0.01
"""

import dataclasses
import sys

import gymnasium
import numpy as np
from torch import nn

import simmaster

CELLS, STEPS = 30, 45


class RND(simmaster.PPO):
    """A predictor learns to imitate a fixed random network. Its error is large where it has had little data."""

    needs_next_observation = True
    bonus_coef: float = 0.001  # Much more, and wandering would pay better than ending the episode.

    def setup(self, policy):
        [inputs] = policy.observation_space.shape
        self.target, self.predictor = network(inputs).requires_grad_(False), network(inputs)

    def targets(self, steps):
        """Add the bonus to the reward, in units of its mean over the batch."""
        error = self.error(steps.next_observation)
        bonus = self.bonus_coef * error / steps.mean(error)
        return super().targets(dataclasses.replace(steps, reward=steps.reward + bonus))

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        error = batch.mean(self.error(batch.next_observation))
        return loss + error, {**metrics, "rnd_error": error}

    def error(self, observation):
        """A loss gets observations as the environment gave them. Scale yours, if they are not of about unit size."""
        return (self.predictor(observation) - self.target(observation)).square().mean(-1)


def network(inputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 32))


class Corridor(gymnasium.Env):
    """Pays only in its last cell. Which of the two actions leads onwards differs from cell to cell."""

    observation_space = gymnasium.spaces.Box(0, 1, (CELLS,))
    action_space = gymnasium.spaces.Discrete(2)
    onwards, views = np.random.default_rng(0).integers(2, size=CELLS), np.eye(CELLS, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.steps = 0
        return self.views[0], {}

    def step(self, action):
        self.cell = self.cell + 1 if action == self.onwards[self.cell] else max(0, self.cell - 2)
        self.steps += 1
        arrived = self.cell == CELLS - 1
        return self.views[self.cell], float(arrived), arrived, self.steps == STEPS, {}


if __name__ == "__main__":
    algorithm = {} if "--without" in sys.argv else {"name": RND}
    config = {"env": {"id": Corridor}, "algorithm": algorithm, "run": {"steps": 300_000, "stop_at_return": 0.9}}
    summary = simmaster.train(config)
    print(f"After {summary['steps']:,} steps, this share of the episodes reach the end: {summary['return_mean']:.2f}")
