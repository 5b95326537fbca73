"""Finding a tensor environment's spaces, which only some packages declare as Gymnasium's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from simmaster.envs.base import supported_spaces
from simmaster.errors import SimmasterError, brief
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import leaves, nest


def find_spaces(observation_space: Any, action_space: Any, observation: Any, action_bound: float | None) -> Spaces:
    """Return one copy's spaces. Unless Gymnasium's is declared, the observation's follows from a batch of them.

    `action_space` may also be a number of actions, or any object with a `shape`, a `low` and a `high`.
    """
    if not isinstance(observation_space, Space):
        observation_space = _space_of(observation)
    if isinstance(action_space, int):
        action_space = spaces.Box(-np.inf, np.inf, (action_space,))
    elif not isinstance(action_space, Space):
        low, high = (np.full(action_space.shape, each, np.float32) for each in (action_space.low, action_space.high))
        action_space = spaces.Box(low, high)
    if action_bound is not None:
        action_space = nest(action_space, (_bounded(leaf.space, action_bound) for leaf in leaves(action_space)))
    return Spaces.build(supported_spaces(observation_space, action_space).describe())


def _space_of(batch: Any) -> Space[Any]:
    if isinstance(batch, Mapping):  # A TensorDict is one.
        return spaces.Dict({key: _space_of(part) for key, part in batch.items()})
    if not isinstance(batch, torch.Tensor):
        raise SimmasterError(f"an observation is {brief(batch)}, not a tensor or a dict of them.")
    if batch.dtype == torch.uint8:
        return spaces.Box(0, 255, tuple(batch.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(batch.shape[1:]))


def _bounded(space: Space[Any], bound: float) -> Space[Any]:
    if not isinstance(space, spaces.Box):
        return space
    low, high = (np.nan_to_num(each, posinf=bound, neginf=-bound) for each in (space.low, space.high))
    return spaces.Box(low, high, dtype=space.dtype)
