"""What the three learning examples share: arguments, addresses, a score and a network."""

import argparse
import statistics
import sys
import tempfile
from collections import deque
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def addresses():
    with tempfile.TemporaryDirectory() as folder:
        yield f"ipc://{folder}/c2s", f"ipc://{folder}/s2c"


def mlp(outputs, width=64, activation=nn.Tanh):
    """For CartPole's four numbers."""
    return nn.Sequential(
        nn.Linear(4, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, outputs)
    )


def set_up(description):
    """Read the command line, and give the score to keep."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--target", type=float, default=475, help="stop at this mean return (475)")
    parser.add_argument("--steps", type=float, default=1e6, help="or give up after this many steps (1e6)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(1)
    return Score(options)


class Score:
    """The mean return of the last 100 episodes, against the target."""

    def __init__(self, options):
        self.options = options
        self.returns, self.steps, self.episodes, self.reached = deque(maxlen=100), 0, 0, False

    @property
    def done(self):
        return self.reached or self.steps >= self.options.steps

    def add(self, episode_return):
        if self.done:
            return
        self.returns.append(episode_return)
        self.steps += int(episode_return)  # CartPole pays 1 a step.
        self.episodes += 1
        mean = statistics.fmean(self.returns)
        self.reached = self.episodes >= 100 and mean >= self.options.target
        if self.done or self.episodes % 100 == 0:
            print(f"{self.steps:,} steps: mean return {mean:.1f}", flush=True)

    def exit(self):
        sys.exit(0 if self.reached else f"{self.options.target:g} was not reached")
