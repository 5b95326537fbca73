"""Policies, distributions and optimisers as users would write them."""

import math

import torch
from torch import nn

import simmaster


def own(name):
    return f"{__file__}:{name}"


class Laplace(simmaster.Distribution):
    def setup(self, features, size):
        self.mean = nn.Linear(features, size)
        self.log_scale = nn.Parameter(torch.full((size,), self.log_std_init))

    def sample(self, features, noise):
        uniform = torch.erf(noise / math.sqrt(2)).clamp(-0.999999, 0.999999)
        action = self.mean(features) - self.log_scale.exp() * uniform.sign() * torch.log1p(-uniform.abs())
        return action, self.score(features, action)[0]

    def score(self, features, action):
        laplace = torch.distributions.Laplace(self.mean(features), self.log_scale.exp())
        return laplace.log_prob(action).sum(1), laplace.entropy().sum(1)


class Plain(simmaster.Policy):
    """For a vector and an action that is not nested."""

    def setup(self, width=8):
        self.trunk = nn.Sequential(nn.Linear(self.observation_space.shape[0], width), nn.Tanh())
        self.head, self.critic = self.build_distribution(width), nn.Linear(width, 1)

    def encode(self, observation, state):
        features = self.trunk(observation)
        return features, self.critic(features).squeeze(1), state

    def sample(self, features, noise, mask):
        return self.head.sample(features, noise, *[mask] * bool(mask.numel()))

    def score(self, features, action, mask):
        return self.head.score(features, action, *[mask] * bool(mask.numel()))


class Remembering(Plain):
    """A recurrent policy for the toy `Cue`, whose features are a dict."""

    def setup(self, width=16):
        self.state_size, self.cell = width, nn.GRUCell(4, width)
        self.head, self.critic = self.build_distribution(width), nn.Linear(width, 1)

    def encode(self, observation, state):
        state = self.cell(torch.cat([observation["cue"], observation["turn"]], 1), state)
        return {"memory": state}, self.critic(state).squeeze(1), state

    def sample(self, features, noise, mask):
        return self.head.sample(features["memory"], noise, mask)

    def score(self, features, action, mask):
        return self.head.score(features["memory"], action, mask)


class Counting(torch.optim.Optimizer):
    """Sign descent that keeps Python numbers, both for each parameter and in its groups."""

    def __init__(self, params, lr, shrink=0.9):
        super().__init__(params, {"lr": lr, "shrink": shrink, "size": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["size"] *= group["shrink"]
            for each in group["params"]:
                self.state[each]["count"] = count = self.state[each].get("count", 0) + 1
                each -= group["lr"] * group["size"] * each.grad.sign() / count
