"""An environment that costs almost nothing, and whose observations take enough memory to be seen."""

import gymnasium
import numpy as np


class Instant(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (128,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation, self.left = self.np_random.random(128, np.float32), int(self.np_random.integers(1, 400))
        return self.observation, {}

    def step(self, action):
        self.left -= 1
        return self.observation, float(action), not self.left, False, {}
