"""Finding out, by random play, which arrays of an observation are stacks of the latest frames."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simmaster.config.schema import Config
from simmaster.envs.building import build_group, probe_group
from simmaster.envs.from_config import open_experiment
from simmaster.envs.multiagent.group import GamesGroup
from simmaster.envs.random_play import RandomPlay, random_action
from simmaster.spaces.layout import Arrays
from simmaster.wire.messages import FIRST, asking

_STEPS, _SECONDS, _CHANGES = 200, 5.0, 8


class Stack(NamedTuple):
    """An array seen as [before, frames, after]. Each step drops the frame at one end, and adds one at the other."""

    before: int
    frames: int
    after: int

    @classmethod
    def of_one(cls, shape: tuple[int, ...]) -> "Stack":
        return cls(1, 1, math.prod(shape))


def find_stacks(config: Config, policy: str, number: int) -> dict[str, Stack]:
    """Play the environment with this run-wide `number`, and return the stacks that `policy` observes, by path."""
    possible: dict[str, list[Stack]] = {}
    changes = 0
    for before, after in _consecutive_observations(config, policy, number):
        changed = [path for path in before if not np.array_equal(before[path], after[path])]
        for path in changed:
            candidates = possible.get(path, _divisions(before[path].shape))
            possible[path] = [stack for stack in candidates if _has_shifted(stack, before[path], after[path])]
        if (changes := changes + bool(changed)) == _CHANGES:
            break
    return {path: max(stacks, key=lambda stack: stack.frames) for path, stacks in possible.items() if stacks}


def _divisions(shape: tuple[int, ...]) -> list[Stack]:
    """List the ways to divide one axis into 2 to 32 equal frames."""
    return [
        Stack(math.prod(shape[:axis]), frames, math.prod(shape[axis:]) // frames)
        for axis, size in enumerate(shape)
        for frames in range(2, 33)
        if size % frames == 0
    ]


def _has_shifted(stack: Stack, before: NDArray[Any], after: NDArray[Any]) -> bool:
    before, after = before.reshape(stack), after.reshape(stack)
    return np.array_equal(before[:, 1:], after[:, :-1]) or np.array_equal(before[:, :-1], after[:, 1:])


def _consecutive_observations(config: Config, policy: str, number: int) -> Iterator[tuple[Arrays, Arrays]]:
    """Yield pairs of what one of the policy's agents acts on in two successive steps of an episode."""
    with (
        open_experiment(config) as (_, experiment),
        closing(build_group(replace(experiment, mode="probe"), [number], 0)) as group,
    ):
        mapping = replace(probe_group(group).policy_mapping(config), self_play={})
        if isinstance(group, GamesGroup):
            group.set_mapping(mapping)
        rng, step, before = np.random.default_rng(0), group.reset(), None
        players = {role: RandomPlay(spaces, rng) for role, spaces in mapping.roles.items()}
        deadline = time.monotonic() + _SECONDS
        for _ in range(_STEPS):
            rows = step.roles.get(policy)
            if rows is not None and len(rows.flags) and asking(rows.flags)[0]:
                after = {path: array[0].copy() for path, array in rows.observation.items()}
                if before is not None and not rows.flags[0] & FIRST:
                    yield before, after
                    if time.monotonic() > deadline:
                        return
                before = after
            step = group.step(random_action(players, step))
