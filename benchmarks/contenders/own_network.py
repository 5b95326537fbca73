"""An MLP as a user would write it, for `policy.network`."""

from torch import nn


def mlp(observation_space):
    return nn.Sequential(nn.Linear(observation_space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
