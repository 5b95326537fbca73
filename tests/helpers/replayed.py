"""Steps for a replay buffer, toys with known Q-values, and small off-policy runs."""

import os
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import torch
from gymnasium import spaces
from support import on_one_core
from toys import Toy

from simmaster import train
from simmaster.config.loading import load_config
from simmaster.kernels.loading import Kernels
from simmaster.replay.buffer import Transitions
from simmaster.spaces.description import Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.nests import concatenate
from simmaster.training.method import PolicySpec, method_for, resolve_for_spaces

SMALL = {
    "dqn": {
        "policy.network_kwargs.hidden": [32],
        "algorithm.updates_per_step": 0.5,
        "algorithm.minibatch_size": 32,
        "algorithm.lr": 5e-3,
    },
    "sac": {
        "policy.network_kwargs.hidden": [32],
        "policy.critics.hidden": [32],
        "algorithm.minibatch_size": 32,
        "algorithm.lr": 5e-3,
        "algorithm.updates_per_step": 0.5,
    },
}


def replayed(name):
    return f"{__file__}:{name}"


def run(algorithm, env_id, steps, settings=None, callbacks=(), **kwargs):
    """Train small networks quickly, in this process unless `settings` says otherwise."""
    config = {"env": {"id": env_id, "kwargs": kwargs}, "algorithm.name": algorithm, "run.steps": steps}
    config |= {"simulators.processes": 0, "run.dir": "out", "algorithm.target_tau": 0.1}
    alone = not any(key.startswith(("simulators", "run.deterministic")) for key in settings or {})
    with on_one_core() if alone else nullcontext():
        return train(config, {**SMALL.get(algorithm, {}), **(settings or {})}, callbacks)


@contextmanager
def learner_for(observed, acted, settings, fused=False):
    """A `ReplayLearner` as a run would build it, with no thread and no environment."""
    both = Spaces(observed, acted)
    config = resolve_for_spaces(load_config({"env.id": "unused", "algorithm.replay_size": 500} | settings), both)
    with closing(Kernels(["off_policy"])) as kernels:
        spec = PolicySpec(config, both, kernels=kernels if fused else None)
        handle = method_for(config).build_learner(spec, torch.device("cpu"), None)
        with handle.resources:
            yield handle.learner


def transitions(steps):
    """Join steps, each a dict of one row's fields, as a buffer takes them. Those left out have plain values."""
    plain = {"client": 0, "first": False, "state": np.zeros(0, np.float32), "action": [0], "reward": np.float32(0)}
    plain |= {"terminated": False, "truncated": False, "info": {}}
    fields = concatenate([plain | step for step in steps], np.array)
    return Transitions(**{"action_mask": None, "next_action_mask": None} | fields)


def random_steps(policy, count, rng, masked=False):
    """One client's random steps in a policy's spaces, in episodes of about ten."""
    policy.observation_space.seed(0)
    layout, seen = Layout(policy.observation_space, ""), Layout(policy.observation_space, "").zeros(count + 1)
    for row in range(count + 1):
        layout.write(seen, row, policy.observation_space.sample())
    ending, is_discrete = rng.random(count), policy.mask_layout.width > 0
    action = rng.integers(2, size=(count, 1)) if is_discrete else rng.uniform(-1, 1, (count, policy.noise_size))
    masks = rng.random((count + 1, policy.mask_layout.width)) < 0.6
    masks[:, :1] = True
    return Transitions(
        client=np.zeros(count, np.int64),
        count=np.arange(count),
        first=np.roll(ending < 0.1, 1),
        observation={path: array[:-1] for path, array in seen.items()},
        state=np.zeros((count, policy.state_size), np.float32),
        action=action if is_discrete else action.astype(np.float32),
        reward=rng.standard_normal(count, np.float32),
        terminated=ending < 0.05,
        truncated=(ending >= 0.05) & (ending < 0.1),
        next_observation={path: array[1:] for path, array in seen.items()},
        action_mask=masks[:-1] if masked else None,
        next_action_mask=masks[1:] if masked else None,
        info={},
    )


class Corridor(Toy):
    """Each of four steps pays `wage`, whatever the action. After a time limit it shows the start again."""

    observation_space = spaces.Discrete(4)
    length = 4
    wage = 1.0

    def __init__(self, continuous=False, **settings):
        super().__init__(**settings)
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def observe(self):
        return self.t % 4

    def pay(self, action):
        return self.wage


class Cliff(Corridor):
    """Episodes from 0 meet a time limit at 1, unpaid. Others start there, are paid and end."""

    length = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(2))
        return self.t, {}

    def step(self, action):
        self.t += 1
        return self.t, float(self.t == 2), self.t == 2, self.t == 1, {}


class Film(Toy):
    """Shows a grey frame of noise, which a stacking wrapper can then repeat."""

    observation_space = spaces.Box(0, 255, (24, 24), np.uint8)
    length = 40

    def observe(self):
        return self.np_random.integers(256, size=(24, 24), dtype=np.uint8)


class Mortal(Toy):
    """Counts from a number of its own, for 60 steps. Its process dies in the second episode."""

    length = 60

    def observe(self):
        if self.t == 0:
            self.start = self.np_random.integers(10**6)
        if self.total == 80:
            os._exit(1)
        return np.float32([self.start + self.t])
