"""One Atari game as a Gymnasium environment, with no-op starts, frame skip and frame stacking."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.env import AtariEnv
from gymnasium import spaces
from numpy.typing import NDArray

from simmaster.config.schema import AtariConfig
from simmaster.envs.atari.frames import Frames

_FRAMES_A_SECOND = 60
_CHANCE_OF_NO_FIRE, _MOST_FIRE_FRAMES = 1e-6, 120


class AtariGame(AtariEnv):
    """An Atari game that shows uint8 [height, width, stack]. A group calls `begin` and `play`, and does the stacking.

    Each new seed loads the cartridge again, which is slow. Give the first one as `seed` to load it only once.
    """

    def __init__(self, atari: AtariConfig, options: Mapping[str, Any], seed: int | None = None) -> None:
        self._atari, self._unused_seed = atari, seed
        ALEInterface.setLoggerMode(LoggerMode.Error)  # The base class is too late to stop the banner.
        super().__init__(obs_type="grayscale", frameskip=1, **options)
        self.observation_space = spaces.Box(0, 255, (atari.size, atari.size, atari.stack), np.uint8)
        self.metadata = {**self.metadata, "render_fps": _FRAMES_A_SECOND / atari.frame_skip}
        self._frames = self.frames_for(1)
        sticky = options["repeat_action_probability"]  # The chance that a frame ignores its button.
        enough = (n for n in range(1, _MOST_FIRE_FRAMES) if sticky**n < _CHANCE_OF_NO_FIRE)
        self._fire_frames = next(enough, _MOST_FIRE_FRAMES) if Action.FIRE in self._action_set else 0

    def frames_for(self, count: int) -> Frames:
        """Allocate frame stacks for `count` games like this one."""
        height, width = self.ale.getScreenDims()
        return Frames(count, (height, width), self._atari.size, self._atari.stack)

    def seed_game(self, seed: int | None = None) -> tuple[int, int]:
        """Seed the emulator. The base class's constructor calls this, and so uses the constructor's `seed`."""
        return super().seed_game(self._unused_seed if seed is None else seed)

    def begin(self, screen: NDArray[np.uint8], seed: int | None = None) -> None:
        """Start a game, idle for a random while, press FIRE, which some games wait for, and draw on `screen`."""
        super().reset(seed=None if seed == self._unused_seed else seed)
        self._unused_seed = None
        idle = int(self.np_random.integers(max(1, self._atari.noop_max)))
        for button in [Action.NOOP] * idle + [Action.FIRE] * self._fire_frames:
            self.ale.act(button)
            if self.ale.game_over():
                self.ale.reset_game()
        self.ale.getScreenGrayscale(screen)

    def play(self, action: int, screen: NDArray[np.uint8]) -> tuple[float, bool, bool]:
        """Repeat the action, draw the maximum of the last two frames, and return (reward, terminated, truncated)."""
        ale, button, reward = self.ale, self._action_set[action], 0.0
        for _ in range(self._atari.frame_skip - 1):  # Once the game is over, these do nothing.
            reward += ale.act(button)
        before = ale.getScreenGrayscale() if self._atari.frame_skip > 1 else 0
        reward += ale.act(button)
        ale.getScreenGrayscale(screen)
        np.maximum(screen, before, out=screen)
        return reward, ale.game_over(with_truncation=False), ale.game_truncated()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self.begin(self._frames.screens[0], seed)
        self._frames.restart()
        return self._frames.stacks[0].copy(), {"lives": self.ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        outcome = self.play(action, self._frames.screens[0])
        self._frames.push()
        return self._frames.stacks[0].copy(), *outcome, {"lives": self.ale.lives()}
