"""A small batch made from an environment's sample steps, on which `simmaster check` tries one real update."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simmaster.config.algorithms import OnPolicyConfig, batch_rows
from simmaster.config.schema import EnvConfig
from simmaster.envs.group import mask_of
from simmaster.learn.learner import Learner
from simmaster.policy.policy import Policy
from simmaster.replay.buffer import Transitions
from simmaster.segments import Segments
from simmaster.spaces.layout import Layout
from simmaster.spaces.nests import map_arrays
from simmaster.training.replay_actor import as_transitions
from simmaster.wire.messages import Rows

_MOST_ROWS, _STEPS_TO_REPLAY = 256, 16


def rehearsal_batch(env: EnvConfig, keys: OnPolicyConfig, learner: Learner, samples: Sequence[Rows]) -> Segments:
    """Build about one minibatch by cycling through `samples`, or blank observations, with the policy's actions."""
    steps = keys.segment_steps
    count = max(2, min(keys.minibatch_size, batch_rows(keys, env.count), _MOST_ROWS) // steps)
    return _segments(env, learner.policy, samples, (steps, count), learner.needs_next_observation)


def rehearsal_steps(env: EnvConfig, policy: Policy, samples: Sequence[Rows]) -> Transitions:
    """Build a few steps for a replay buffer in the same way, as if each were by a client of its own."""
    segments = _segments(env, policy, samples, (1, _STEPS_TO_REPLAY), has_next=True)
    segments.origin = np.arange(_STEPS_TO_REPLAY).repeat(2).reshape(1, -1, 2)
    return as_transitions(segments)


def _segments(
    env: EnvConfig, policy: Policy, samples: Sequence[Rows], shape: tuple[int, int], has_next: bool
) -> Segments:
    blank = Layout(policy.spaces.observation, "observation").blanks(1)
    samples = samples or [Rows(blank, np.zeros(1, np.float32), np.zeros(1, np.uint8))]
    steps, count = shape
    rows = [samples[row % len(samples)] for row in range(steps * count)]

    def stacked(parts: Sequence[Any], filler: float) -> Any:
        like = next((part for part in parts if part is not None), None)
        return None if like is None else np.concatenate([np.full_like(like, filler) if p is None else p for p in parts])

    observation = {path: stacked([row.observation[path] for row in rows], 0) for path in rows[0].observation}
    mask, state = stacked([mask_of(row) for row in rows], 1), np.zeros((len(rows), policy.state_size), np.float32)
    info = {key: stacked([row.info.get(key) for row in rows], 0) for key in env.info_keys}
    _, action, log_prob, value, _ = policy.predict(observation, state, mask, np.random.default_rng(0))
    columns = {
        "observation": observation,
        "action": action,
        "action_mask": mask,
        "info": {key: np.zeros(len(rows), np.float32) if column is None else column for key, column in info.items()},
        "reward": stacked([row.reward for row in rows], 0),
        "log_prob": log_prob,
        "value": value,
        "next_value": np.roll(value, -count),
    }
    if has_next:
        columns["next_observation"] = {path: np.roll(array, -count, axis=0) for path, array in observation.items()}
    first, terminated, truncated = np.zeros((3, *shape), bool)
    first[0] = terminated[-1, 0] = truncated[-1, 1] = True
    return Segments(
        **map_arrays(lambda column: column.reshape(*shape, *column.shape[1:]), columns),
        first=first,
        terminated=terminated,
        truncated=truncated,
        version=np.zeros(shape, np.int64),
        valid=np.ones(shape, bool),
        state=state[:count],
    )
