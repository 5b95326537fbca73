"""The work of a periodic evaluation: environments and policies of its own, given one set of weights after another."""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from simmaster.config.schema import EvalConfig, PolicyConfig
from simmaster.launch.child import end_if_asked
from simmaster.learn.threads import prepare_thread
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device
from simmaster.runtime.playing import EVAL_INCARNATION, play
from simmaster.runtime.scores import tally
from simmaster.simulators.building import build_group, load_states
from simmaster.simulators.group import Experiment
from simmaster.simulators.simulator import NICENESS
from simmaster.user_state import states_for
from simmaster.wire.layout import Arrays
from simmaster.wire.messages import PULSE_SECONDS

READY, PULSE = "ready", "pulse"


@dataclass(frozen=True)
class Brief:
    """All that a judge needs. It is picklable."""

    experiment: Experiment
    numbers: range
    policies: dict[str, PolicyConfig]
    settings: EvalConfig


class Judge:
    """Every evaluation starts from the same seeds, so that two scores differ only by their weights."""

    def __init__(self, brief: Brief, pulse: Callable[[], None]) -> None:
        assert brief.experiment.cast is not None
        self._brief, self._cast = brief, brief.experiment.cast
        with torch.random.fork_rng(devices=[]):
            self._policies = {
                name: Policy(self._cast.spaces[name], settings).requires_grad_(False).eval()
                for name, settings in brief.policies.items()
            }
        self._group = build_group(brief.experiment, brief.numbers, EVAL_INCARNATION, pulse)
        self.shared_spaces = self._group.shared_spaces

    def judge(self, weights: dict[str, Arrays], env_states: dict[int, bytes]) -> dict[str, Any]:
        """Play the episodes with these weights, by policy, and the training environments' states. Gives the scores."""
        settings, seed = self._brief.settings, self._brief.experiment.seed
        for name, policy in self._policies.items():
            policy.load_state_dict(to_device(weights[name], policy.device))
        numbers = self._brief.numbers
        load_states(self._group, numbers, states_for(numbers, env_states), self._brief.experiment.reconfigured)
        played = play(self._policies, self._group, settings.episodes, seed, settings.greedy, settings.max_steps)
        return tally(played, self._cast, self._cast.lead)

    def close(self) -> None:
        """Close the environments."""
        self._group.close()


def serve(brief: Brief, parent: Connection) -> None:
    """A judge's process. It says `READY`, answers weights with scores, and sends `PULSE` while it makes progress."""
    os.nice(NICENESS)
    prepare_thread()
    last_pulse = time.monotonic()

    def pulse() -> None:
        nonlocal last_pulse
        end_if_asked()
        if time.monotonic() - last_pulse > PULSE_SECONDS:
            last_pulse = time.monotonic()
            parent.send(PULSE)

    with closing(Judge(brief, pulse)) as judge, suppress(EOFError):
        parent.send(READY)
        while True:
            end_if_asked()
            if parent.poll(1.0):
                parent.send(judge.judge(*parent.recv()))
