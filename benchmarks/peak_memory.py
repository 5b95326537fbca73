"""Set the peak RAM of real runs against the estimate that `simmaster check` gives for them.

python benchmarks/peak_memory.py [CASE ...]

The peak is the sum of each process's own high-water mark, which Linux keeps. Each run saves several checkpoints
while it trains. The script exits with status 1 if any peak is more than a quarter away from its estimate.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import psutil

TOLERANCE = 0.25
_SHORT = ["algorithm.epochs=1", "run.steps=5000"]
_SHORTER = ["algorithm.epochs=1", "env.count=8", "run.steps=1000"]
CASES = {
    "flat_bytes": ["env.kwargs.shape=[50000]", *_SHORT],
    "large_mlp": ["env.kwargs.shape=[4]", "policy.network_kwargs.hidden=[3500,3500,3500]", *_SHORTER],
    "large_cnn": ["env.kwargs.shape=[336,336,3]", "algorithm.minibatch_size=64", *_SHORTER],
    "atari_frames": ["env.kwargs.shape=[84,84,4]", *_SHORT],
    "depth_frames": ["env.kwargs={shape: [128,128,2], dtype: uint16}", *_SHORT],
    "evaluated": ["env.kwargs.shape=[50000]", "eval={every_steps: 2000, episodes: 2}", *_SHORT],
}


class Noise(gymnasium.Env):
    """Shows random numbers, and pays at random."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, shape: list[int], dtype: str = "uint8") -> None:
        self.observation_space = gymnasium.spaces.Box(0, np.iinfo(dtype).max, shape, np.dtype(dtype))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action: int) -> tuple:
        return self._observe(), self.np_random.random(), self.np_random.random() < 0.02, False, {}

    def _observe(self) -> np.ndarray:
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=self.observation_space.dtype)


def command(verb: str, overrides: list[str]) -> list[str]:
    return [sys.executable, "-m", "simmaster", verb, f"env.id={__file__}:Noise", "run.device=cpu", *overrides]


def estimate(overrides: list[str]) -> int:
    return json.loads(subprocess.check_output(command("check", [*overrides, "--json"])))["memory_bytes"]["total"]


def peak(overrides: list[str]) -> int:
    """The most that the processes which were alive together had each taken."""
    highest = 0
    with tempfile.TemporaryDirectory() as folder:
        ours = [f"run.dir={folder}/run", "run.checkpoint_seconds=5"]
        with psutil.Popen(command("train", [*overrides, *ours]), stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                    highest = max(highest, sum(map(high_water_mark, [run, *run.children(recursive=True)])))
                time.sleep(0.05)
    if run.returncode:
        sys.exit(f"the run failed, with status {run.returncode}")
    return highest


def high_water_mark(process: psutil.Process) -> int:
    """In bytes. A process that is ending has none."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    ratios = []
    for name in names:
        expected, found = estimate(CASES[name]), peak(CASES[name])
        ratios.append(found / expected)
        print(
            f"{name:14} estimate {expected >> 20:5} MiB   peak {found >> 20:5} MiB   ratio {ratios[-1]:.2f}", flush=True
        )
    sys.exit(any(abs(ratio - 1) > TOLERANCE for ratio in ratios))


if __name__ == "__main__":
    main()
