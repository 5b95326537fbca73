"""Playing whole episodes with a policy that does not learn."""

import logging
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.simulators.group import Group
from simmaster.wire.infos import mean_infos
from simmaster.wire.messages import FIRST

EVAL_INCARNATION = 1 << 32
"""No simulator has this one, so no training episode shares an evaluation's seeds."""
_SUSPICIOUS_STEPS = 100_000
_log = logging.getLogger("simmaster")


class Played(NamedTuple):
    """One whole game."""

    number: int
    score: float
    length: int
    info: dict[str, float]


def play(
    policy: Policy, group: Group, episodes: int, rng: np.random.Generator | None, max_steps: int | None = None
) -> Iterator[Played]:
    """Each episode as it ends; greedily if there is no `rng`.

    Of n environments, the i-th plays numbers i, i + n, i + 2n… Taking whichever episodes ended first
    would favour the short ones. An episode of `max_steps` is scored as it stands, and is its environment's last.
    """
    numbers, waited = np.arange(group.size), 0
    state = np.zeros((group.size, policy.state_size), np.float32)
    fields = group.reset()
    while (numbers < episodes).any():
        state[fields["flags"] & FIRST > 0] = 0
        noise = policy.heads.noise(rng, group.size)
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
        if max_steps is not None and group.steps >= max_steps:
            scores, lengths = group.so_far()
            for row in np.flatnonzero((lengths >= max_steps) & (numbers < episodes)).tolist():
                yield Played(int(numbers[row]), float(scores[row]), max_steps, {})
                if numbers[row] + group.size < episodes:
                    _log.warning("an episode reached eval.max_steps, so fewer than eval.episodes are played.")
                numbers[row] = episodes
        elif max_steps is None and waited == _SUSPICIOUS_STEPS:
            _log.warning(
                "an episode has lasted %s steps. If it cannot end, add gymnasium.wrappers:TimeLimit to env.wrappers.",
                f"{waited:,}",
            )


def tally(played: Iterable[Played]) -> dict[str, Any]:
    """The scores in the order of their numbers, and their means."""
    _, returns, lengths, infos = zip(*sorted(played, key=lambda episode: episode.number), strict=True)
    return {
        "return_mean": statistics.fmean(returns),
        "return_std": statistics.pstdev(returns),
        "returns": list(returns),
        "lengths": list(lengths),
        "info": mean_infos(infos),
    }
