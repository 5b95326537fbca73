"""Environments that each stress one thing."""

import time

import gymnasium
import numpy as np

SLOW_STEP_SECONDS = 0.02


class Instant(gymnasium.Env):
    """An environment that costs almost nothing, and whose observations take enough memory to be seen."""

    observation_space = gymnasium.spaces.Box(0, 1, (128,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation, self.left = self.np_random.random(128, np.float32), int(self.np_random.integers(1, 400))
        return self.observation, {}

    def step(self, action):
        self.left -= 1
        return self.observation, float(action), not self.left, False, {}


class Sleeping(Instant):
    """An environment that waits through each step, as one does that talks to another program."""

    def step(self, action):
        time.sleep(SLOW_STEP_SECONDS)
        return super().step(action)


class Computing(Instant):
    """An environment whose step takes a fixed amount of CPU time, however long it must wait for a core."""

    def step(self, action):
        due = time.thread_time() + SLOW_STEP_SECONDS
        while time.thread_time() < due:
            sum(range(1000))
        return super().step(action)


def dict_cartpole() -> gymnasium.Env:
    """Make a CartPole that shows the cart and the pole as two entries of a Dict."""
    pair = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"),
        lambda state: {"cart": state[:2], "pole": state[2:]},
        gymnasium.spaces.Dict(cart=pair, pole=pair),
    )
