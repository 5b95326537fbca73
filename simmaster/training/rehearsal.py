"""A small batch made from an environment's sample steps, on which `simmaster check` tries one real update."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from simmaster.config.algorithms import OnPolicyConfig, batch_rows
from simmaster.config.schema import EnvConfig
from simmaster.envs.group import mask_of
from simmaster.learn.learner import Learner
from simmaster.segments import Segments
from simmaster.spaces.layout import Layout
from simmaster.spaces.nests import map_arrays
from simmaster.wire.messages import Rows

_MOST_ROWS = 256


def rehearsal_batch(env: EnvConfig, keys: OnPolicyConfig, learner: Learner, samples: Sequence[Rows]) -> Segments:
    """Build about one minibatch by cycling through `samples`, or blank observations, with the policy's actions."""
    policy = learner.policy
    blank = Layout(policy.spaces.observation, "observation").blanks(1)
    samples = samples or [Rows(blank, np.zeros(1, np.float32), np.zeros(1, np.uint8))]
    steps = keys.segment_steps
    count = max(2, min(keys.minibatch_size, batch_rows(keys, env.count), _MOST_ROWS) // steps)
    shape, rows = (steps, count), [samples[row % len(samples)] for row in range(steps * count)]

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
    if learner.needs_next_observation:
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
