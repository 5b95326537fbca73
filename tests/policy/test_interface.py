"""Acting, learning and playing use only the `Policy` interface, so they work with a policy that is not ours."""

import numpy as np
import torch
from gymnasium import spaces

from simmaster import PPO
from simmaster.config.algorithms import PPOConfig
from simmaster.config.schema import PolicyConfig
from simmaster.learn.learner import Learner
from simmaster.policy.policy import Evaluation, Policy, Step
from simmaster.policy.predictor import Predictor
from simmaster.policy.standalone import StandalonePolicy
from simmaster.segments import ActionColumns, OutcomeColumns
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.training.rollout_buffer import RolloutBuffer

ROWS = 64


class Coin(Policy):
    """A logistic regression on one number."""

    state_size, feature_size, noise_size = 0, 1, 1

    def __init__(self):
        super().__init__(Spaces(spaces.Box(-1, 1, (1,)), spaces.Discrete(2, start=5)), PolicyConfig(network="mlp"))
        self.slope, self.value_head = torch.nn.Parameter(torch.zeros(())), torch.nn.Linear(1, 1)

    def coin(self, observation):
        return torch.distributions.Bernoulli(logits=self.slope * observation[ROOT][..., 0])

    def noise(self, rng, rows):
        return np.float32(rng.logistic(size=(rows, 1)))

    def step(self, observation, state, action_mask, noise):
        heads = ((coin := self.coin(observation)).logits + noise[:, 0] > 0).float()
        return Step({ROOT: heads}, coin.log_prob(heads), self.value(observation, state), state)

    def decode(self, action):
        return {ROOT: action[ROOT] + 5}

    def value(self, observation, state):
        return self.returns.invert(self.value_head(observation[ROOT])[..., 0])

    def evaluate(self, observation, state, first, action_mask, action):
        coin = self.coin(observation)
        return Evaluation(coin.log_prob(action[ROOT]), coin.entropy(), self.value(observation, state), None)


def test_another_class_of_policy_acts_learns_and_plays():
    policy, rng, clients = Coin(), np.random.default_rng(0), np.arange(ROWS)
    learner, predictor = Learner(policy, PPO(PPOConfig(lr=0.1)), rng), Predictor(policy, rng)
    buffer, always, state = RolloutBuffer(1, ROWS), np.ones(ROWS, bool), np.zeros((ROWS, 0), np.float32)
    for update in range(15):
        observation = {ROOT: np.float32(rng.choice([-1, 1], (ROWS, 1)))}
        env_action, action, log_prob, value, _ = predictor.predict(observation, state, None)
        reward = np.float32((env_action[ROOT] == 6) == (observation[ROOT][:, 0] > 0))
        columns = ActionColumns(observation, always, None, action, log_prob, value, np.full(ROWS, update))
        buffer.record_actions(clients, columns, state)
        buffer.record_outcomes(clients, OutcomeColumns(reward, always, ~always, {}, value))
        learner.update(buffer.take(ROWS))
        predictor.load(update + 1, learner.acting_weights())
    assert reward.mean() > 0.85
    assert [StandalonePolicy(policy).act([x], greedy=True) for x in (-1.0, 1.0)] == [5, 6]
