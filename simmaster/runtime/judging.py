"""The work of a periodic evaluation: environments and a policy of its own, given one set of weights after another."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from simmaster.config.schema import EvalConfig, PolicyConfig
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device
from simmaster.runtime.playing import EVAL_INCARNATION, play, tally
from simmaster.simulators.group import Experiment, Group
from simmaster.simulators.simulator import NICENESS
from simmaster.training.threads import prepare_thread
from simmaster.wire.layout import Arrays
from simmaster.wire.messages import PULSE_SECONDS
from simmaster.wire.spaces import Spaces

READY, PULSE = "ready", "pulse"


@dataclass(frozen=True)
class Brief:
    """All that a judge needs. It is picklable."""

    experiment: Experiment
    numbers: range
    spaces: dict[str, Any]
    policy: PolicyConfig
    settings: EvalConfig


class Judge:
    """Every evaluation starts from the same seeds, so that two scores differ only by their weights."""

    def __init__(self, brief: Brief, pulse: Callable[[], None]) -> None:
        self._brief = brief
        with torch.random.fork_rng(devices=[]):
            self._policy = Policy(Spaces.build(brief.spaces), brief.policy).requires_grad_(False).eval()
        self._group = Group(brief.experiment, brief.numbers, EVAL_INCARNATION, pulse)
        self.spaces = self._group.spaces

    def judge(self, weights: Arrays) -> dict[str, Any]:
        """Play the episodes, and give their scores."""
        settings = self._brief.settings
        self._policy.load_state_dict(to_device(weights, self._policy.device))
        rng = None if settings.greedy else np.random.default_rng(self._brief.experiment.seed)
        return tally(play(self._policy, self._group, settings.episodes, rng, settings.max_steps))

    def close(self) -> None:
        """Close the environments."""
        self._group.close()


def serve(brief: Brief, descriptor: int) -> None:
    """A judge's process. It says `READY`, answers weights with scores, and sends `PULSE` while it makes progress."""
    os.nice(NICENESS)
    prepare_thread()
    parent, last_pulse = Connection(descriptor), time.monotonic()

    def pulse() -> None:
        nonlocal last_pulse
        if time.monotonic() - last_pulse > PULSE_SECONDS:
            last_pulse = time.monotonic()
            parent.send(PULSE)

    with closing(Judge(brief, pulse)) as judge, suppress(EOFError):
        parent.send(READY)
        while True:
            parent.send(judge.judge(parent.recv()))
