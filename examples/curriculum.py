"""A curriculum: a lock that random play never opens is learned from its last digit backwards.

python examples/curriculum.py [--without]
"""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import simmaster

DIGITS, KEYS = 10, 4
CODE = np.random.default_rng(0).integers(KEYS, size=DIGITS)


class Lock(gymnasium.Env):
    """Pays 1 for the whole code. A wrong key ends the episode, so chance opens it once in a million tries."""

    observation_space, action_space = spaces.Discrete(DIGITS + 1), spaces.Discrete(KEYS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = (options or {}).get("digits", DIGITS)  # The curriculum has typed the rest.
        self.digits = self.left
        return self.left, {}

    def step(self, action):
        right = action == CODE[-self.left]
        self.left -= int(right)
        opened = self.left == 0
        return self.left, float(opened), opened or not right, False, {"digits": self.digits}


class Curriculum:
    """Adds a digit whenever the recent episodes were all at this level, and mostly opened the lock."""

    digits = 1

    def __call__(self, run, metrics):
        if metrics.get("info/digits") == self.digits and metrics["return_mean"] > 0.6:
            if self.digits == DIGITS:
                run.stop()
            self.digits = min(self.digits + 1, DIGITS)
        run.set_env_params({"digits": self.digits})
        run.log({"digits": self.digits})

    def state_dict(self):
        """Checkpoints keep this, so that a resumed run goes on at its level."""
        return {"digits": self.digits}

    def load_state_dict(self, state):
        self.digits = state["digits"]


if __name__ == "__main__":
    config = {
        "env": {"id": Lock, "count": 32},
        "algorithm": {"lr": 2e-3, "entropy_coef": 0.1, "segment_steps": 16, "epochs": 4},
        "eval": {"every_steps": 10_000, "episodes": 1, "greedy": True},  # On the whole lock: no callback reaches it.
        "run": {"steps": 50_000},
    }
    summary = simmaster.train(config, callbacks=[] if "--without" in sys.argv else [Curriculum()], progress=True)
    print("The whole lock is", "opened" if summary["eval_return_mean"] == 1 else "still shut")
