"""One real update of each policy in training, for `check`: on the run's device, with the run's loss."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from simmaster.config.policies import entry_for
from simmaster.config.schema import Config
from simmaster.errors import ConfigError, explain
from simmaster.learn.learner import Learner
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import to_device, to_numpy
from simmaster.runtime.policies import RunPolicies
from simmaster.segments import Segments
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.nests import map_arrays
from simmaster.tools.trial import Trial
from simmaster.training.storage import batch_rows

_MOST_ROWS = 256


def rehearse_updates(roster: RunPolicies, learners: Mapping[str, object], trial: Trial | None) -> None:
    """Learn from a small batch of the trial's observations. Whatever fails is a `ConfigError`."""
    if trial is None and roster.config.env.info_keys:  # Only the outside simulators know those entries' shapes.
        return
    for name, learner in learners.items():
        if isinstance(learner, Learner) and entry_for(roster.config, name).train:
            samples = (trial.samples[name] if trial else []) or [_blank_sample(learner.policy.spaces)]
            try:
                learner.update(_segments(roster.configs[name], learner.policy, samples, name))
            except Exception as error:
                whose = f" of the policy {name}" if roster.mapping.several else ""
                raise ConfigError(
                    f"a trial update{whose} on {learner.policy.device} failed:\n{explain(error)}"
                ) from error


def _blank_sample(spaces: Spaces) -> dict[str, Any]:
    observation = Layout(spaces.observation, "observation").blanks(1)
    return {"observation": observation, "action_mask": None, "reward": np.zeros(1, np.float32), "info": None}


def _segments(config: Config, policy: Policy, samples: Sequence[Mapping[str, Any]], name: str) -> Segments:
    """About a minibatch of steps, in which the samples take turns and the policy has chosen the actions."""
    steps = config.on_segments.segment_steps
    count = max(2, min(config.on_segments.minibatch_size, batch_rows(config), _MOST_ROWS) // steps)
    shape, rows = (steps, count), [samples[row % len(samples)] for row in range(steps * count)]

    def stacked(parts: Sequence[Any], filler: float) -> Any:
        like = next((part for part in parts if part is not None), None)
        return None if like is None else np.concatenate([np.full_like(like, filler) if p is None else p for p in parts])

    observation = {path: stacked([row["observation"][path] for row in rows], 0) for path in rows[0]["observation"]}
    mask, state = stacked([row["action_mask"] for row in rows], 1), np.zeros((len(rows), policy.state_size), np.float32)
    info = {key: stacked([(row["info"] or {}).get(key) for row in rows], 0) for key in config.env.info_keys}
    noise = policy.heads.noise(np.random.default_rng(0), len(rows))
    with torch.no_grad():
        action, log_prob, value, _ = to_numpy(
            tuple(policy.step(*to_device((observation, state, mask, noise), policy.device)))
        )
    columns = {
        "observation": observation,
        "action": action,
        "action_mask": mask,
        "info": {key: np.zeros(len(rows), np.float32) if column is None else column for key, column in info.items()},
        "reward": stacked([row["reward"] for row in rows], 0),
        "log_prob": log_prob,
        "value": value,
        "next_value": np.roll(value, -count),
    }
    first, terminated, truncated = np.zeros((3, *shape), bool)
    first[0], terminated[-1, 0], truncated[-1, 1] = True, True, True
    return Segments(
        **map_arrays(lambda column: column.reshape(*shape, *column.shape[1:]), columns),
        first=first,
        terminated=terminated,
        truncated=truncated,
        version=np.zeros(shape, np.int64),
        valid=np.ones(shape, bool),
        state=state[:count],
        policy=name,
    )
