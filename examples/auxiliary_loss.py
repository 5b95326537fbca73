"""PPO with an auxiliary loss: the policy's features must also predict an entry of the info.

    python examples/auxiliary_loss.py

From the command line: algorithm.name=examples/auxiliary_loss.py:AuxiliaryPPO algorithm.aux_coef=0.5
"""

import gymnasium
from torch import nn

import simmaster


class AuxiliaryPPO(simmaster.PPO):
    aux_coef: float = 1.0  # Each is a key of `algorithm:`. A float also takes a schedule.
    aux_key: str = "pole_speed"

    def setup(self, policy):
        self.head = nn.Linear(policy.feature_size, 1)

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        error = batch.mean((self.head(batch.features).squeeze(-1) - batch.info[self.aux_key]).square())
        return loss + self.aux_coef * error, {**metrics, "aux_error": error}


class PoleSpeed(gymnasium.Wrapper):
    """Tells how fast the pole turns after each step."""

    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        return observation, *outcome, {**info, "pole_speed": observation[3]}


if __name__ == "__main__":
    changes = {
        "env.wrappers": [PoleSpeed],
        "env.info_keys": ["pole_speed"],
        "algorithm.name": AuxiliaryPPO,
        "algorithm.aux_coef": [[0, 1.0], [1e4, 0.5]],
        "run.steps": 1e4,
    }
    simmaster.train("cartpole.yaml", changes, [lambda run, metrics: print(f"aux_error {metrics['aux_error']:.3f}")])
