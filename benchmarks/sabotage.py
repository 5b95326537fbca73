"""The soak's wrapper for CartPole. It takes its orders from files."""

import os
import time
from pathlib import Path

import gymnasium

_LOOK_EVERY = 20


class Sabotaged(gymnasium.Wrapper):
    """Whichever environment first sees a file `fault` does what it says. While `swapped` exists, left is right."""

    def __init__(self, env: gymnasium.Env, folder: str) -> None:
        super().__init__(env)
        self._folder, self._steps, self._swapped = Path(folder), 0, False

    def reset(self, **keys):
        self._swapped = (self._folder / "swapped").exists()
        return super().reset(**keys)

    def step(self, action):
        observation, *rest = super().step(action ^ self._swapped)
        self._steps += 1
        match self._take_order() if self._steps % _LOOK_EVERY == 0 else None:
            case "raise":
                raise RuntimeError("sabotage")
            case "exit":
                os._exit(7)
            case "abort":
                os.abort()
            case "hang":
                time.sleep(1e6)
            case "nan":
                observation = observation * float("nan")
        return observation, *rest

    def _take_order(self) -> str | None:
        try:
            return (self._folder / "fault").rename(self._folder / "taken").read_text()
        except FileNotFoundError:
            return None
