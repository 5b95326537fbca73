"""`simmaster/Reach-v0`: a goal task whose reward is too sparse to be learned without hindsight."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_STRIDE, _STRIDES_TO_THE_EDGE, _STEPS = 0.25, 4, 50


class Reach(gymnasium.Env[Any, Any]):
    """A point in a cube must get to a goal and stay there. Each of its 50 steps elsewhere costs 1.

    It moves by up to a stride along every axis or, if `discrete`, by a whole stride along one or none. It is at the
    goal within half a stride on each axis, which in five `dimensions` is one of 59,049 places.
    """

    def __init__(self, dimensions: int = 5, discrete: bool = False) -> None:
        if dimensions < 1:
            raise ValueError(f"dimensions must be at least 1, not {dimensions}")
        cube = spaces.Box(-1, 1, (dimensions,))
        self.observation_space = spaces.Dict(achieved_goal=cube, desired_goal=cube)
        self.action_space = spaces.Discrete(2 * dimensions + 1) if discrete else cube
        self._dimensions, axes = dimensions, np.eye(dimensions)
        self._moves = np.concatenate([axes, -axes, np.zeros((1, dimensions))]) if discrete else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        strides = self.np_random.integers(-_STRIDES_TO_THE_EDGE, _STRIDES_TO_THE_EDGE + 1, (2, self._dimensions))
        (self._position, self._goal), self._time = _STRIDE * strides, 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        move = action if self._moves is None else self._moves[action]
        self._position, self._time = (self._position + _STRIDE * move).clip(-1, 1), self._time + 1
        seen = self._observe()
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {}))
        return seen, reward, False, self._time == _STEPS, {"success": reward == 0}

    def compute_reward(self, achieved_goal: NDArray[Any], desired_goal: NDArray[Any], info: Any) -> NDArray[Any]:
        """Return the reward for one pair of goals, or for each of a batch."""
        return np.where(np.abs(achieved_goal - desired_goal).max(-1) < _STRIDE / 2, 0.0, -1.0)

    def _observe(self) -> dict[str, NDArray[np.float32]]:
        return {"achieved_goal": self._position.astype(np.float32), "desired_goal": self._goal.astype(np.float32)}
