"""Tasks in which everything depends on the seed and on every action so far, so that a wrong replay shows."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from games import Duel, Shifts
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from toys import Counts


def wandering(name):
    return f"{__file__}:{name}"


def once(name):
    """True in only one process, and only the first time."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Walk(Counts, gymnasium.Env):
    """A noisy walk, which ends far from the middle or by chance. Each episode starts further out than the last.

    Its observation is wide enough for six copies to form two teams.
    """

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (48,), np.float32), spaces.Discrete(2)

    def __init__(self, chance=0.05, continuous=False):
        self.chance = chance
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else self.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.t = self.count + 1, 0
        self.place = self.np_random.normal() + self.count / 100
        return self.observe(), {"lives": 2}

    def step(self, action):
        self.t += 1
        self.place = 0.9 * self.place + float(np.sum(action)) - 0.5 + self.np_random.normal()
        is_over, info = self.np_random.random() < self.chance, {"lives": 2 - (self.t > 5), "place": self.place}
        return self.observe(), -abs(self.place), is_over and self.place > 0, is_over and self.place <= 0, info

    def observe(self):
        return np.float32([self.place, self.t / 10] * 24)


class Endless(Walk):
    """It has a complete state, and notes each step that any process takes."""

    complete_state = True

    def __init__(self):
        super().__init__(chance=0)

    def step(self, action):
        with Path("steps-taken").open("a") as file:
            file.write(".")
        return super().step(action)

    def state_dict(self):
        return {"count": self.count, "t": self.t, "place": self.place}

    def load_state_dict(self, state):
        vars(self).update(state)


class Unseeded(Walk):
    """The copy with the number 1 shows the clock."""

    def __init__(self, context):
        super().__init__()
        self.index = context.index

    def observe(self):
        return super().observe() + np.float32(time.time() % 1 * (self.index == 1))


class Forgetful(Walk):
    """Its rewards grow with a count of its episodes, which it does not save."""

    bonus = 0

    def reset(self, **arguments):
        self.bonus += 1
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest


class Cursed(Walk):
    """Its process ends whenever it is reset with the first seed that it ever had in training."""

    def __init__(self, context):
        super().__init__()
        if (context.mode, context.index) == ("train", 0) and once("curse"):
            Path("curse").write_text(str(context.seed))

    def reset(self, *, seed=None, options=None):
        if Path("curse").exists() and Path("curse").read_text() == str(seed):
            os._exit(7)
        return super().reset(seed=seed)


class Mortal(gymnasium.Wrapper):
    """Fails once after each number of steps in `at`. With none, it always fails at step 4 of one episode."""

    def __init__(self, env, fault="kill", at=()):
        super().__init__(env)
        self.fault, self.at, self.total = fault, at, 0

    def reset(self, *, seed=None, options=None):
        self.seed, self.t = seed, 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.total, self.t = self.total + 1, self.t + 1
        if not self.at and (self.t, self.total > 20) == (4, True) and once("chosen"):
            Path("chosen").write_text(str(self.seed))
        is_doomed = self.t == 4 and Path("chosen").exists() and Path("chosen").read_text() == str(self.seed)
        if is_doomed or (self.total in self.at and once(f"died-{self.total}")):
            if self.fault == "raise":
                raise ValueError("the gearbox jammed")
            os.kill(os.getpid(), signal.SIGKILL) if self.fault == "kill" else os._exit(7)
        return super().step(action)


def walks(num_envs):
    return gymnasium.vector.SyncVectorEnv([Walk] * num_envs)


class Crowd(Shifts):
    """Its agents come and go at random, and see their own and the others' actions."""

    def __init__(self):
        super().__init__(dict.fromkeys("ABC", (0, 0)))

    def reset(self, seed=None, options=None):
        lengths, self.sum = np.random.default_rng(seed).integers(2, 12, 3).tolist(), 0
        self.shifts = {"A": (0, lengths[0]), "B": (0, lengths[1]), "C": (2, 2 + lengths[2])}
        return super().reset(seed)

    def observe(self, agent):
        return np.float32([self.sum / 10 + self.rng.normal()])

    def pay(self, agent, actions):
        self.sum += int(actions[agent]) * (1 + "ABC".index(agent))
        return float(actions[agent] == self.t % 2)


class Bout(Duel):
    """A turn-based game of a random length, whose players see the moves so far."""

    def reset(self, seed=None, options=None):
        self.rounds, self.history = int(np.random.default_rng(seed).integers(1, 6)), 0.0
        super().reset()

    def step(self, action):
        self.history = self.history / 2 + (action or 0)
        super().step(action)

    def observe(self, agent):
        return np.float32([self.history + self.moves])


class Walks(gymnasium.vector.VectorEnv):
    """Noisy walks in one array, which spend a step on each reset. Their state is complete."""

    complete_state, single_observation_space, single_action_space = True, Walk.observation_space, Walk.action_space

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.observation_space = batch_space(Walk.observation_space, num_envs)
        self.action_space = batch_space(Walk.action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.places, self.over = self.np_random.normal(size=(self.num_envs, 48)), np.zeros(self.num_envs, bool)
        return self.places.astype(np.float32), {}

    def step(self, actions):
        moved = np.where(self.over[:, None], 0, 0.9 * self.places + actions[:, None])
        self.places = moved + self.np_random.normal(size=moved.shape)
        self.over = ~self.over & (self.np_random.random(self.num_envs) < 0.2)
        return self.places.astype(np.float32), self.places[:, 0], self.over, np.zeros_like(self.over), {}

    def state_dict(self):
        return {"places": self.places, "over": self.over}

    def load_state_dict(self, state):
        vars(self).update(state)
