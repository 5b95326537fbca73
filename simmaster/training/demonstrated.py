"""Turning demonstrations into steps for a replay buffer."""

from collections.abc import Iterator

import numpy as np
import torch

from simmaster.config.schema import EnvConfig
from simmaster.envs.datasets import Demonstrations
from simmaster.policy.actions import ActionLayout
from simmaster.policy.actor_and_q import side_by_side
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device
from simmaster.replay.buffer import Transitions

_CLIENT = -1  # No simulator has this number.
_STEPS_AT_ONCE = 1024


def demonstrated_steps(data: Demonstrations, policy: Policy, env: EnvConfig) -> Iterator[Transitions]:
    """Yield all the steps, a few at a time. They have no infos, and their recurrent states are all 0."""
    ends = data.lengths.cumsum()
    layout = ActionLayout(policy.action_space, policy.settings.encoding_version)
    action = side_by_side(layout.encode(to_device(data.action, torch.device("cpu")))).numpy()
    reward = (np.sign(data.reward) if env.atari.clip_rewards else data.reward).astype(np.float32)
    for start in range(0, ends[-1], _STEPS_AT_ONCE):
        rows = np.arange(start, min(start + _STEPS_AT_ONCE, ends[-1]))
        episode = np.searchsorted(ends, rows, side="right")
        is_last = rows == ends[episode] - 1
        following = {path: array[np.where(is_last, rows, rows + 1)] for path, array in data.observation.items()}
        for path, array in following.items():
            array[is_last] = data.last_observation[path][episode[is_last]]
        yield Transitions(
            client=np.full(len(rows), _CLIENT),
            count=rows,
            first=rows == (ends - data.lengths)[episode],
            observation={path: array[rows] for path, array in data.observation.items()},
            state=np.zeros((len(rows), policy.state_size), np.float32),
            action=action[rows],
            reward=reward[rows],
            terminated=is_last & data.terminated[episode],
            truncated=is_last & ~data.terminated[episode],
            next_observation=following,
            action_mask=None,
            next_action_mask=None,
            info={key: np.zeros(len(rows), np.float32) for key in env.info_keys},
        )
