"""One Atari game, preprocessed as ale-py's vector environment does it.

That one is faster, but takes no wrappers, mode or difficulty, and cannot render.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ale_py import Action
from ale_py.env import AtariEnv
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.config.schema import AtariConfig

_FRAMES_A_SECOND = 60


class AtariGame(AtariEnv):
    """Observations are uint8 [height, width, stack], the newest frame last."""

    def __init__(self, atari: AtariConfig, options: Mapping[str, Any]) -> None:
        super().__init__(obs_type="grayscale", frameskip=1, **options)
        self._atari = atari
        height, width = self.ale.getScreenDims()
        self._rows, self._columns = _averaging(atari.size, height), _averaging(atari.size, width).T
        self.observation_space = spaces.Box(0, 255, (atari.size, atari.size, atari.stack), np.uint8)
        self.metadata = {**self.metadata, "render_fps": _FRAMES_A_SECOND / atari.frame_skip}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Press FIRE, which some games wait for, and idle for a random while."""
        super().reset(seed=seed, options=options)
        idle = int(self.np_random.integers(max(1, self._atari.noop_max)))
        if Action.FIRE in self._action_set:
            self.ale.act(Action.FIRE)
            idle -= 1
        for _ in range(idle):
            self.ale.act(Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        self._stack = np.zeros((self._atari.size, self._atari.size, self._atari.stack), np.uint8)
        return self._push(self.ale.getScreenGrayscale()), {"lives": self.ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        """Repeat the action, and show the brighter of the last two frames at each pixel."""
        reward, screens = 0.0, []
        for left in reversed(range(self._atari.frame_skip)):
            reward += self.ale.act(self._action_set[action])
            if left < 2 or self.ale.game_over():
                screens.append(self.ale.getScreenGrayscale())
            if self.ale.game_over():
                break
        ending = self.ale.game_over(with_truncation=False), self.ale.game_truncated()
        return self._push(np.maximum(screens[0], screens[-1])), reward, *ending, {"lives": self.ale.lives()}

    def _push(self, screen: NDArray[np.uint8]) -> NDArray[np.uint8]:
        frame = np.rint(self._rows @ screen.astype(np.float32) @ self._columns).astype(np.uint8)
        self._stack = np.concatenate([self._stack[..., 1:], frame[..., None]], axis=-1)
        return self._stack.copy()


def _averaging(new: int, old: int) -> NDArray[np.float32]:
    """[new, old]: the share of each old pixel in each new one."""
    edges, pixels = np.linspace(0, old, new + 1)[:, None], np.arange(old)
    overlap = (np.minimum(edges[1:], pixels + 1) - np.maximum(edges[:-1], pixels)).clip(0)
    return np.asarray(overlap * new / old, np.float32)
