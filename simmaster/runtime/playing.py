"""Playing whole episodes with a policy that does not learn."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.simulators.group import Group
from simmaster.wire.messages import FIRST

_SUSPICIOUS_STEPS = 100_000


class Played(NamedTuple):
    """One whole game."""

    number: int
    score: float
    length: int
    info: dict[str, float]


def play(policy: Policy, group: Group, episodes: int, rng: np.random.Generator | None) -> Iterator[Played]:
    """Each episode as it ends; greedily if there is no `rng`.

    Of n environments, the i-th plays numbers i, i + n, i + 2n… Taking whichever episodes ended first
    would favour the short ones.
    """
    numbers, waited = np.arange(group.size), 0
    state = np.zeros((group.size, policy.state_size), np.float32)
    fields = group.reset()
    while (numbers < episodes).any():
        state[fields["flags"] & FIRST > 0] = 0
        greedy = np.zeros((group.size, policy.heads.noise_size), np.float32)
        noise = greedy if rng is None else policy.heads.noise(rng, group.size)
        with torch.inference_mode():
            step = policy.step(
                *to_device((fields["observation"], state, fields.get("action_mask"), noise), policy.device)
            )
            action, state = policy.heads.to_environment(step.action), to_numpy(step.state)
        fields, waited = group.step(action), waited + 1
        for row, score, length, *info in fields.get("episodes", ()):
            if numbers[row] < episodes:
                yield Played(int(numbers[row]), score, length, info[0] if info else {})
                numbers[row], waited = numbers[row] + group.size, 0
        if waited == _SUSPICIOUS_STEPS:
            logging.getLogger("simmaster").warning(
                "an episode has lasted %s steps. If it cannot end, add gymnasium.wrappers:TimeLimit to env.wrappers.",
                f"{waited:,}",
            )
