"""Small environments with known answers. Configs name them by reference, as users name theirs."""

import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def toy(name):
    return f"{__file__}:{name}"


class Toy(gymnasium.Env):
    """Counts its steps. Subclasses say what it shows, pays and when it ends."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)
    length = 3
    time_limit = False

    def __init__(self, **settings):
        vars(self).update(settings)
        self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        self.total += 1
        reward, over = self.pay(action), self.t == self.length
        return self.observe(), reward, over and not self.time_limit, over and self.time_limit, self.info()

    def observe(self):
        return np.array([self.t], np.float32)

    def pay(self, action):
        return 1.0

    def info(self):
        return {}


class Constant(Toy):
    length = 5
    time_limit = True

    def observe(self):
        return np.ones(1, np.float32)


class Lives(Toy):
    length = 15

    def pay(self, action):
        return 10.0

    def info(self):
        return {"lives": 3 - self.t // 5}


class RandomStart(Toy):
    """Pays its first observation. It draws that from the global generator if told to."""

    length = 1
    use_global = False

    def observe(self):
        if self.t == 0:
            self.value = np.random.random() if self.use_global else self.np_random.random()  # noqa: NPY002
        return np.array([self.value], np.float32)

    def pay(self, action):
        return self.value


class Offsets(Toy):
    observation_space = spaces.Discrete(2, start=10)
    action_space = spaces.Discrete(3, start=-1)
    length = 1

    def observe(self):
        return 10 + int(self.np_random.integers(2))

    def pay(self, action):
        return float(action == -1)


class Doubles(Toy):
    """Always returns float64, whatever it declares, and pays for matching the observation's sign."""

    length = 1

    def __init__(self, dtype):
        super().__init__()
        self.observation_space = spaces.Box(-1, 1, (1,), np.dtype(dtype))
        self.action_space = spaces.Box(-1, 1, (1,), np.dtype(dtype))

    def observe(self):
        self.side = self.np_random.choice([-1.0, 1.0])
        return np.array([self.side], np.float64)

    def pay(self, action):
        assert action.dtype == self.action_space.dtype
        return action[0] * self.side


class OddBounds(Toy):
    action_space = spaces.Box(np.float32([-np.inf, 0, 2]), np.float32([np.inf, np.inf, 2]))
    length = 1

    def pay(self, action):
        assert np.isfinite(action).all()
        assert action[2] == 2
        return -abs(action[0] + 1) - abs(action[1] - 1)


class Pictures(Toy):
    """Pays for saying whether the picture is bright."""

    length = 1

    def __init__(self, shape):
        super().__init__(observation_space=spaces.Box(0, 255, tuple(shape), np.uint8))

    def observe(self):
        self.bright = int(self.np_random.integers(2))
        return np.full(self.observation_space.shape, 50 + 150 * self.bright, np.uint8)

    def pay(self, action):
        return float(action == self.bright)


class Faulty(Toy):
    """Misbehaves at its step number `at`, or in its constructor if that is 0."""

    length = 10

    def __init__(self, fault, at):
        super().__init__(fault=fault, at=at)
        if at == 0:
            self.misbehave()

    def observe(self):
        return np.float32([np.nan]) if (self.total, self.fault) == (self.at, "nan") else super().observe()

    def pay(self, action):
        return self.misbehave() if self.total == self.at else 1.0

    def misbehave(self):
        match self.fault:
            case "raise":
                raise ValueError("the gearbox jammed")
            case "exit":
                os._exit(7)
            case "abort":
                os.abort()
            case "hang":
                time.sleep(3600)
        return np.inf if self.fault == "inf" else 1.0


class Unlucky(Faulty):
    """Shows its number, its process and its steps. Only number 0 misbehaves, and only in its first life."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    length = None

    def __init__(self, context, fault="none", at=-1):
        self.index, lived = context.index, Path(f"{context.mode}-{context.index}")
        first = lived.name == "train-0" and not lived.exists()
        lived.touch()
        super().__init__(fault if first else "none", at)

    def reset(self, **keys):
        if self.at == "reset":
            self.misbehave()
        return super().reset(**keys)

    def observe(self):
        time.sleep(0.001)
        return np.float32([self.index, os.getpid(), *super().observe()])


class Erratic(gymnasium.Wrapper):
    """Its delays differ in every run."""

    def step(self, action):
        time.sleep(random.SystemRandom().choice([0] * 12 + [0.0005, 0.004]))
        return super().step(action)


class BrokenReset(Toy):
    def reset(self, *, seed=None, options=None):
        raise OSError("no licence")


class Slow(Toy):
    seconds = 0.1

    def pay(self, action):
        time.sleep(self.seconds)
        return 1.0


class Parent(Toy):
    """Has a child process of its own, and notes in `folder` what it imported and that it was closed."""

    def __init__(self, folder):
        super().__init__(folder=Path(folder))
        self.child = subprocess.Popen(["sleep", "3600"])
        (self.folder / f"torch-{'torch' in sys.modules}").touch()

    def close(self):
        (self.folder / f"closed-{os.getpid()}-{id(self)}").touch()


class Lopsided(Toy):
    """Half its episodes pay 0 and last one step. The others pay 1 for each of 100."""

    def observe(self):
        if self.t == 0:
            self.length = self.np_random.choice([1, 100])
        return super().observe()

    def pay(self, action):
        return float(self.length == 100)


class FewLegal(Toy):
    """One to three of 1,400 actions are legal, and any other raises. The last state has none."""

    action_space = spaces.Discrete(1400)

    def __init__(self, where, empty_at=None):
        super().__init__(where=where, empty_at=empty_at)
        if where == "observation":
            self.observation_space = spaces.Dict(t=Toy.observation_space, action_mask=spaces.MultiBinary(1400))

    def observe(self):
        self.mask = np.zeros(1400, np.int8)
        if self.t < self.length and self.total != self.empty_at:
            self.mask[self.np_random.integers(1400, size=self.np_random.integers(1, 4))] = 1
        return {"t": super().observe(), "action_mask": self.mask} if self.where == "observation" else super().observe()

    def pay(self, action):
        assert self.mask[action], f"{action} is illegal"
        return float(action % 2)

    def info(self):
        return {"action_mask": self.mask} if self.where == "info" else {}


class FarFromZero(Toy):
    """Pays for saying which side of 1000 the observation is on."""

    observation_space = spaces.Box(0, 2000, (1,))
    length = 1

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return np.float32([999 + 2 * self.side])

    def pay(self, action):
        return float(action == self.side)


class Untidy(Toy):
    """NumPy scalars, an observation that is not contiguous, and an info of odds and ends."""

    observation_space = spaces.Box(0, 100, (3, 2), np.int16)

    def step(self, action):
        observation, _, over, _, info = super().step(action)
        return observation, np.float32(0.25), np.bool_(over), np.bool_(False), info

    def observe(self):
        return (np.arange(6, dtype=np.int16).reshape(2, 3) + self.t).T

    def info(self):
        odd = {0: (1, 2), "lock": threading.Lock(), "name": "x", "nan": np.nan, "rows": np.ones(3)}
        return {**odd, "success": np.bool_(True), "cost": {"fuel": np.float32(self.t)}}


class Anything(Toy):
    """Samples any observation space, and checks that its actions belong to any action space."""

    def observe(self):
        return self.observation_space.sample()


class Mixed(Toy):
    """Each part of its action must echo a part of its observation. A perfect episode pays 3."""

    observation_space = spaces.Dict(
        eye=spaces.Box(0, 255, (16, 16, 1), np.uint8),
        body=spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(-1, 1, (1,))]),
    )
    action_space = spaces.Dict(
        say=spaces.MultiBinary(1),
        move=spaces.Tuple([spaces.MultiDiscrete([3, 2], start=[1, 1]), spaces.Box(-1, 1, (1,))]),
    )
    length = 1

    def observe(self):
        self.bright, *self.pose, self.side = self.np_random.integers([2, 3, 2, 2])
        body = (np.array(self.pose), np.float32([2 * self.side - 1]))
        return {"eye": np.full((16, 16, 1), 200 * self.bright, np.uint8), "body": body}

    def pay(self, action):
        pose, push = action["move"]
        return (
            float(action["say"][0] == self.bright)
            + float((pose - 1 == self.pose).all())
            + push[0] * (2 * self.side - 1)
        )


class Cue(Toy):
    """Shows 0 or 1, and pays for saying it, then and one step later. Action 2 is masked, and raises."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), turn=spaces.Discrete(3))
    action_space = spaces.Discrete(3)
    length = 2

    def observe(self):
        if self.t == 0:
            self.cue = self.np_random.integers(2)
        return {"cue": np.float32([(2 * self.cue - 1) * (self.t == 0)]), "turn": self.t}

    def pay(self, action):
        assert action != 2
        return float(action == self.cue)

    def info(self):
        return {"action_mask": np.int8([1, 1, 0])}


class Aim(Toy):
    """Pays up to 1 in each of two steps, for an action that is near what it shows."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), turn=spaces.Discrete(3))
    action_space = spaces.Box(0, 4, (1,))
    length = 2

    def observe(self):
        self.cue = self.np_random.uniform(-1, 1)
        return {"cue": np.float32([self.cue]), "turn": self.t}

    def step(self, action):
        self.wanted = 2 + 2 * self.cue
        return super().step(action)

    def pay(self, action):
        return 1 - abs(float(action[0]) - self.wanted) / 3


class Guarded(Toy):
    def pay(self, action):
        if not self.api_token.startswith("s3cret"):
            raise PermissionError(f"the token {self.api_token} is wrong")
        return 1.0


class Counts:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Climbing(Counts, Toy):
    """Each episode pays its own number."""

    length, dies_at = 1, None

    def reset(self, **arguments):
        self.count += 1
        return super().reset(**arguments)

    def pay(self, action):
        if self.count == self.dies_at and not Path("died").exists():
            Path("died").touch()
            os._exit(3)
        return self.count


class Doubling(Counts, gymnasium.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.count += 2
        return *outcome, {"doubled": self.count}


class Levelled(Toy):
    length = 1

    def reset(self, *, seed=None, options=None):
        self.options = options or {}
        return super().reset(seed=seed)

    def pay(self, action):
        return self.options.get("level", 1) + self.options.get("bonus", {}).get(1, 0)


class Sized(Toy):
    """Each copy has bounds of its own, and refuses an action outside them."""

    def __init__(self, context):
        reach = 1 / (1 + context.index)
        super().__init__(observation_space=spaces.Box(0, 3 + reach, (1,)), action_space=spaces.Box(-reach, reach, (1,)))


def module_paying(wage, preamble):
    """The source of a user's module, for any process, whose `make()` gives a toy that pays `wage` for its one step."""
    return (
        f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nimport toys\n{preamble}\n\n"
        f"def make():\n    return toys.Toy(length=1, pay=lambda action: {wage})\n"
    )


class Guess(Toy):
    """Shows 0 or 1 and pays for saying it, which is a success. With `jam_at`, that step of each copy raises."""

    length, jam_at, wage = 1, None, 1.0
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def reset(self, *, seed=None, options=None):
        self.wage, self.was_right = (options or {}).get("wage", self.wage), False
        return super().reset(seed=seed)

    def observe(self):
        self.cue = self.np_random.integers(2)
        return np.float32([self.cue])

    def pay(self, action):
        if self.total == self.jam_at:
            raise ValueError("the <gearbox> jammed")
        self.was_right = bool(action == self.cue)
        return self.wage * self.was_right

    def info(self):
        return {"success": self.was_right, "misses": 1 - self.was_right}

    def render(self):
        return np.full((600, 900, 3), 200 * self.t, np.uint8) if self.render_mode == "rgb_array" else None
