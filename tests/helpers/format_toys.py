"""The code that the run folders in `formats/1-policies` name. A change here would change what their weights mean."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

VECTOR, STEERING = spaces.Box(-1, 1, (3,)), spaces.Box(-5, 5, (2,))
FLOAT_STACK = spaces.Box(0, 1, (2, 16, 16, 1))
SPACES = {
    "vector": (VECTOR, STEERING),
    "tiny_units": (spaces.Box(-1e-5, 1e-5, (3,)), STEERING),
    "wide_actions": (VECTOR, spaces.Box(np.float32([0, -1e7]), np.float32([2e6, 1e7]))),
    "codes": (spaces.Box(0, 255, (3, 3), np.uint8), STEERING),
    "float_stack": (FLOAT_STACK, STEERING),
    "float_stack_in_dict": (spaces.Dict(eye=spaces.Box(0, 255, (12, 12, 1), np.uint8), stack=FLOAT_STACK), STEERING),
    "other_images": (
        spaces.Dict(
            depth=spaces.Box(0, np.tile(np.float32([255, 10]), (16, 16, 1))),
            grey=spaces.Box(0, 1, (16, 16, 1)),
            stack_last=spaces.Box(0, 255, (16, 16, 1, 2), np.uint8),
        ),
        STEERING,
    ),
}


def observation_at(space, step):
    """A member of the space that depends on the step alone, and on no library's random numbers."""
    if isinstance(space, spaces.Dict):
        return {key: observation_at(part, step) for key, part in space.items()}
    share = np.sin((step + 1) * np.arange(1, space.low.size + 1)).reshape(space.shape) ** 2
    return (space.low + share * (space.high - space.low)).astype(space.dtype)


class Steer(gymnasium.Env):
    """Pays for a large first action, in episodes of four steps."""

    def __init__(self, spaces):
        self.observation_space, self.action_space = SPACES[spaces]
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return observation_at(self.observation_space, self.steps), {}

    def step(self, action):
        self.steps += 1
        return observation_at(self.observation_space, self.steps), float(action[0]), self.steps % 4 == 0, False, {}


class Race(ParallelEnv):
    """Each of two agents is paid its first action, less the other's, in games of one step."""

    metadata, possible_agents = {}, ["left", "right"]

    def observation_space(self, agent):
        return VECTOR

    def action_space(self, agent):
        return STEERING

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.shown(), {"left": {}, "right": {}}

    def step(self, actions):
        self.agents, lead = [], float(actions["left"][0] - actions["right"][0])
        ended, cut = (dict.fromkeys(self.possible_agents, flag) for flag in (True, False))
        return self.shown(), {"left": lead, "right": -lead}, ended, cut, {"left": {}, "right": {}}

    def shown(self):
        return {agent: observation_at(VECTOR, seat) for seat, agent in enumerate(self.possible_agents)}


class Corners(nn.Module):
    """Looks at the first four numbers of each part of an observation."""

    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(4 * (len(space) if isinstance(space, spaces.Dict) else 1), 4)

    def forward(self, batch):
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return self.layer(torch.cat([part.flatten(1)[:, :4] for part in parts], 1)).tanh()
