"""Whether large settings cost time that they should not: a long `run.return_window`, and a config full of digits.

python benchmarks/long_inputs.py

Each figure is a ratio of two measurements from this one run. The exit status is 1 if one misses its mark.
"""

import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np

import simmaster
from simmaster.config.loading import load_config

LONGEST_WINDOW, CHARACTERS, TRIES = 50_000, 30_000, 3


class Blink(gymnasium.Env):
    """Every step ends an episode, so that keeping the score is a large part of the work."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


def training_seconds(window: int, folder: Path) -> float:
    run = {
        "steps": 2 * LONGEST_WINDOW,
        "return_window": window,
        "stop_at_return": 2,
        "dir": tempfile.mkdtemp(dir=folder),
    }
    return simmaster.train({"env": {"id": Blink, "count": 256}, "algorithm.epochs": 1, "run": run})["seconds"]


def reading_seconds(character: str, folder: Path) -> float:
    (file := folder / "long.yaml").write_text(f"env: {{id: CartPole-v1}}\nrun: {{steps: {character * CHARACTERS}}}")
    began = time.process_time()
    with suppress(simmaster.ConfigError):
        load_config(file)
    return time.process_time() - began


def main() -> int:
    cases = [
        (
            f"Training time, with a window of {LONGEST_WINDOW:,} against 100",
            training_seconds,
            LONGEST_WINDOW,
            100,
            1.15,
        ),
        (f"Time to refuse a value of {CHARACTERS:,} digits against letters", reading_seconds, "1", "x", 2.0),
    ]
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for title, measure, large, usual, mark in cases:
            ratio = statistics.median(measure(large, Path(folder)) / measure(usual, Path(folder)) for _ in range(TRIES))
            print(f"{title}: {ratio:.2f} (the mark is {mark:g} at most)")
            missed |= ratio > mark
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
