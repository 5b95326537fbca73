"""One small task, behind each contract of tensor environments. They all overwrite the tensors that they have returned.

An episode has two steps, and is of one of four kinds, which each copy takes in turn. A step pays its kind's wage.
Kind 3 terminates. The others meet a time limit, whose last observation shows kind 2 after kind 1, and else their own.
With `aim`, a step instead pays up to 1 for an action near the kind's target.
"""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import NumpyToTorch

GAMMA = 0.8
SEEN, SECRET = spaces.Box(-np.inf, np.inf, (8,)), spaces.Box(-np.inf, np.inf, (1,))
UNBOUNDED = spaces.Box(-np.inf, np.inf, (1,))
STATES = np.eye(8, dtype=np.float32)
built = []


def true_values(has_last_observation):
    return [0, 0, *([8.2, 9] if has_last_observation else [5, 5]), 10, 10, 1.8, 1]


class Task:
    def __init__(self, num_envs, device="cpu", aim=False, on_step=lambda task: None):
        built.append(self)
        self.num_envs, self.device, self.aim, self.on_step = num_envs, device, aim, on_step
        self.steps, self.is_closed = 0, False
        self.states, self.wages = torch.eye(8, device=device), torch.tensor([0.0, 1, 2, 1], device=device)
        self.seen, self.last = torch.zeros(2, num_envs, 8, device=device)
        self.secret, self.reward = torch.zeros(num_envs, 1, device=device), torch.zeros(num_envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.begin()

    def begin(self):
        self.kind = torch.arange(self.num_envs, device=self.device) % 4
        self.time = torch.zeros_like(self.kind)
        self.seen.copy_(self.states[2 * self.kind])

    def advance(self, action):
        assert (action.shape, action.dtype) == ((self.num_envs, 1), torch.float32)
        assert action.device == self.seen.device
        miss = action.squeeze(1) - (self.kind % 2 - 0.5)
        self.reward.copy_(1 - miss.square().clamp(max=4) if self.aim else self.wages[self.kind])
        action.fill_(1e9)
        ended = self.time == 1
        self.terminated.copy_(ended & (self.kind == 3))
        self.truncated.copy_(ended)  # A termination has both flags.
        self.last.copy_(self.states[2 * (self.kind + (self.kind == 1))].where(ended[:, None], torch.nan))
        self.kind, self.time = (self.kind + 3 * ended) % 4, 1 - self.time
        self.seen.copy_(self.states[2 * self.kind + self.time])
        self.steps += 1
        self.on_step(self)

    def close(self):
        self.is_closed = True


class IsaacLab(Task, gymnasium.Env):
    is_vector_env = True
    has_last_observation = False

    def __init__(self, num_envs, device="cpu", **settings):
        super().__init__(num_envs, device, **settings)
        self.single_observation_space, self.single_action_space = spaces.Dict(policy=SEEN, critic=SECRET), UNBOUNDED
        self.groups, self.extras = {"policy": self.seen, "critic": self.secret}, {}

    def reset(self, *, seed=None, options=None):
        self.begin()
        return self.groups, self.extras

    def step(self, action):
        self.advance(action)
        self.extras["log"] = {"Episode/wage": self.reward, "level": 3, "note": "text"}
        if self.has_last_observation:
            self.extras["final_obs"] = {"policy": self.last, "critic": self.secret}
        return self.groups, self.reward, self.terminated, self.truncated, self.extras


class IsaacLabWithLast(IsaacLab):
    has_last_observation = True


class Mjlab(Task):
    """It is no `gymnasium.Env`, and its spaces are not Gymnasium's."""

    is_vector_env, has_last_observation = True, False
    single_observation_space = SimpleNamespace(spaces={})
    single_action_space = SimpleNamespace(shape=(1,), low=-np.inf, high=np.inf)

    def reset(self, *, seed=None):
        self.begin()
        return {"actor": self.seen, "critic": self.secret}, {}

    def step(self, action):
        self.advance(action)
        return {"actor": self.seen, "critic": self.secret}, self.reward, self.terminated, self.truncated, {}


class ManiSkillVectorEnv(Task, VectorEnv):
    has_last_observation, metadata = True, {"autoreset_mode": AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = SEEN, spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.begin()
        return self.seen, {}

    def step(self, action):
        self.advance(action)
        info = {"success": self.terminated & False, "wage": self.reward * 0}
        if self.steps % 2 == 0:
            final = {"success": self.terminated, "wage": self.reward}
            info |= {"final_observation": self.last, "_final_observation": self.truncated, "final_info": final}
        return self.seen, self.reward, self.terminated, self.truncated, info


class RslRl(Task):
    """It has no `reset`."""

    num_actions, has_last_observation = 1, False

    def get_observations(self):
        return {"policy": self.seen, "critic": self.secret}

    def step(self, action):
        self.advance(action)
        extras = {"time_outs": (self.truncated & ~self.terminated).float()}
        return self.get_observations(), self.reward, self.truncated.long(), extras


class OldRslRl(RslRl):
    """As in Genesis's examples: the critic's observations come in the extras."""

    def reset(self):
        self.begin()
        return self.seen, None

    def get_observations(self):
        return self.seen, {"observations": {"critic": self.secret}}

    def step(self, action):
        (seen, groups), reward, dones, extras = super().step(action)
        return seen, reward, dones, extras | groups


class OneCopy(gymnasium.Env):
    observation_space, action_space = SEEN, spaces.Box(-1, 1, (1,))

    def __init__(self, kind, aim):
        self.kind, self.aim = kind, aim

    def reset(self, *, seed=None, options=None):
        self.kind, self.time = (self.kind + 3) % 4, 0
        return STATES[2 * self.kind], {}

    def step(self, action):
        self.time += 1
        reward = 1 - (action[0] - (self.kind % 2 - 0.5)) ** 2 if self.aim else [0, 1, 2, 1][self.kind]
        ended = self.time == 2
        seen = STATES[2 * (self.kind + (self.kind == 1)) if ended else 2 * self.kind + 1]
        return seen, float(reward), ended and self.kind == 3, ended, {}


def converted(mode):
    def make(num_envs, aim=False):
        copies = [lambda kind=kind: OneCopy(kind % 4, aim) for kind in range(num_envs)]
        return NumpyToTorch(SyncVectorEnv(copies, autoreset_mode=mode))

    make.has_last_observation = True
    return make


CLASSES = [IsaacLab, IsaacLabWithLast, Mjlab, ManiSkillVectorEnv, RslRl, OldRslRl]
CONTRACTS = {each.__name__: each for each in CLASSES} | {
    name: converted(AutoresetMode[name]) for name in ("NEXT_STEP", "DISABLED")
}
PPO = {"algorithm.segment_steps": 5, "algorithm.epochs": 4, "algorithm.lr": 0.01, "algorithm.gae_lambda": 0}
SAC = {"algorithm.name": "sac", "algorithm.variant": "plain", "policy.critics.hidden": [32], "algorithm.lr": 0.01}
SAC |= {"algorithm.minibatch_size": 64, "algorithm.target_tau": 0.2, "algorithm.final_lr_share": 0.01}
SAC |= {"algorithm.temperature": 1e-3, "algorithm.entropy_per_dimension": None}


def config_for(source, steps, settings=PPO, **kwargs):
    env = {"id": source, "count": 16, "kwargs": kwargs, "tensor": "auto" if isinstance(source, type | str) else True}
    rest = {"run.dir": "out", "run.steps": steps, "policy.network_kwargs.hidden": [32], "algorithm.gamma": GAMMA}
    return {f"env.{key}": value for key, value in env.items()} | rest | settings
