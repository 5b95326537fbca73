"""`simmaster/Trap-v0`: a task whose reward leads into a dead end (after Allen, Raisbeck and Lee 2022)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

_COLUMNS, _ROWS, _START = 144, 147, (72, 73)
_REWARD_A_COLUMN = 7.0
_CELL_PIXELS = 3
_FLOOR, _WALL, _TRAIL, _WALKER = (245, 243, 238), (50, 55, 65), (130, 170, 225), (220, 70, 50)


def _walls() -> frozenset[tuple[int, int]]:
    sides = {(column, row) for column in (41, 102) for row in range(14, 133)}
    lips = {(column, row) for column in (*range(41, 53), *range(91, 103)) for row in (14, 132)}
    edges = {(column, row) for column in (-1, _COLUMNS) for row in range(-1, _ROWS + 1)}
    return frozenset(sides | lips | edges | {(column, row) for column in range(_COLUMNS) for row in (-1, _ROWS)})


class Trap(gymnasium.Env[Any, Any]):
    """A grid that pays 7 per column moved right. In 200 steps, going straight earns 203, and round the wall 497.

    Action a moves a // 3 − 1 columns and a % 3 − 1 rows, unless blocked. The observation is the position, in [0, 1].
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    _blocked = _walls()

    def __init__(self, render_mode: str | None = None) -> None:
        self.observation_space, self.action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(9)
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._trail = [_START]
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (column, row), (right, down) = self._trail[-1], divmod(int(action), 3)
        if (place := (column + right - 1, row + down - 1)) not in self._blocked:
            self._trail.append(place)
        return self._observe(), _REWARD_A_COLUMN * (self._trail[-1][0] - column), False, False, {}

    def render(self) -> Any:
        picture = np.full((_ROWS + 2, _COLUMNS + 2, 3), _FLOOR, np.uint8)
        for places, colour in ((self._blocked, _WALL), (self._trail, _TRAIL), (self._trail[-1:], _WALKER)):
            columns, rows = np.array(list(places)).T + 1
            picture[rows, columns] = colour
        return picture.repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)

    def _observe(self) -> NDArray[np.float32]:
        column, row = self._trail[-1]
        return np.array([column / (_COLUMNS - 1), row / (_ROWS - 1)], np.float32)
