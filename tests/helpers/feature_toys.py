"""The toys, the optimiser and the demonstrations that `features.py` needs for particular features."""

import numpy as np
import torch
import toys
from games import Cues
from gymnasium import spaces

from simmaster.spaces.nests import concatenate, map_arrays


def feature_toy(name):
    return f"{__file__}:{name}"


class Fetch(toys.Toy):
    """Pays for naming the desired goal, which is never 2: only hindsight can teach that one. Action 3 is masked."""

    observation_space = spaces.Dict(
        achieved_goal=spaces.Box(0, 1, (3,)), desired_goal=spaces.Box(0, 1, (3,)), turn=spaces.Discrete(3)
    )
    action_space = spaces.Discrete(4)
    length = 2
    goals = np.eye(3, dtype=np.float32)

    def observe(self):
        if self.t == 0:
            self.cue, self.achieved = self.np_random.integers(2), self.goals[self.np_random.integers(3)]
        return {"achieved_goal": self.achieved, "desired_goal": self.goals[self.cue], "turn": self.t}

    def pay(self, action):
        self.achieved = self.goals[action]
        return float(self.compute_reward(self.achieved, self.goals[self.cue], {}))

    def compute_reward(self, achieved, desired, info):
        return (achieved * desired).sum(-1)

    def info(self):
        return {"action_mask": np.int8([1, 1, 1, 0])}


class Steer(Fetch):
    """The same with a Box, whose largest number names the goal."""

    action_space = spaces.Box(-1, 1, (3,))

    def pay(self, action):
        return super().pay(action.argmax())

    def info(self):
        return {}


class Fetches(Cues):
    task = Fetch


TASKS = {"Cue": toys.Cue, "Aim": toys.Aim, "Steer": Steer}


class Copies:
    """Copies of a toy as one tensor environment, by Isaac Lab's contract. It fails unless its actions are tensors."""

    def __init__(self, num_envs, device, task):
        self.num_envs, self.copies = num_envs, [TASKS[task]() for _ in range(num_envs)]
        self.single_observation_space = self.copies[0].observation_space
        self.single_action_space = self.copies[0].action_space

    def reset(self, seed=None):
        seeds = np.random.SeedSequence(seed).generate_state(self.num_envs).tolist()
        return _as_tensors([copy.reset(seed=own) for copy, own in zip(self.copies, seeds, strict=True)])

    def step(self, action):
        results = []
        for copy, own in zip(self.copies, action.numpy(), strict=True):
            seen, reward, terminated, truncated, info = copy.step(own)
            results.append((copy.reset()[0] if terminated else seen, reward, terminated, truncated, info))
        return _as_tensors(results)


def _as_tensors(rows):
    return map_arrays(torch.from_numpy, concatenate(rows, np.array))


class Anchored(torch.optim.Adam):
    """Adam that also keeps each parameter's `origin`, which is its value before the first step."""

    def step(self):
        trained = [each for group in self.param_groups for each in group["params"] if each.grad is not None]
        origins = {each: each.detach().clone() for each in trained if not self.state[each]}
        super().step()
        for each, origin in origins.items():
            self.state[each]["origin"] = origin


def _saying(env, cue):
    return cue if isinstance(env.action_space, spaces.Discrete) else 1.6 * env.goals[cue] - 0.8


def demonstrate(env, folder, episodes):
    """Write a Minari dataset from a teacher who is right at an episode's first step, and mostly wrong at its second."""
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder.absolute() / "data", env.observation_space, env.action_space)
    for seed in range(episodes):
        seen, _ = env.reset(seed=seed)
        actions = [_saying(env, env.cue), _saying(env, 1 - env.cue if seed % 4 else env.cue)]
        later, rewards, terminations, truncations, _ = map(list, zip(*map(env.step, actions), strict=True))
        observations = concatenate([seen, *later], np.array)
        outcomes = {"rewards": rewards, "terminations": terminations, "truncations": truncations}
        storage.update_episodes([EpisodeBuffer(observations=observations, actions=np.array(actions), **outcomes)])
