"""`simmaster/Recall-v0`: a task that only a recurrent policy can learn."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_CELL_PIXELS = 48


class Recall(gymnasium.Env[Any, Any]):
    """The first observation shows one of `cues` cues. Naming it when prompted, `delay` steps later, earns 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, cues: int = 4, delay: int = 10, render_mode: str | None = None) -> None:
        if cues < 2 or delay < 1:
            raise ValueError(f"cues must be at least 2 and delay at least 1, not {cues} and {delay}")
        self.observation_space, self.action_space = spaces.Box(0, 1, (cues + 1,)), spaces.Discrete(cues)
        self.render_mode, self._cues, self._delay = render_mode, cues, delay

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(self._cues)), 0
        return self._light(self._cue), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Advance one step. Only the action after the prompt counts, and the last observation shows that action."""
        self._time += 1
        if self._time > self._delay:
            return self._light(action), float(action == self._cue), True, False, {"success": action == self._cue}
        return self._light(self._cues if self._time == self._delay else None), 0.0, False, False, {}

    def render(self) -> Any:
        colours = np.where(self._lamps[None, :, None] > 0, (255, 200, 40), (50, 55, 65))
        cell = np.pad(np.ones((_CELL_PIXELS - 8, _CELL_PIXELS - 8)), 4)[..., None]
        return np.kron(colours, cell).astype(np.uint8)

    def _light(self, lamp: int | None) -> NDArray[np.float32]:
        self._lamps = (np.arange(self._cues + 1) == lamp).astype(np.float32)
        return np.array(self._lamps)
