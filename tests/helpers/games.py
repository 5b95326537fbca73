"""Small PettingZoo environments with known answers."""

import os
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import AgentSelector
from toys import Aim, Cue


def game(name):
    return f"{__file__}:{name}"


def box(size=1):
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


class Shifts(ParallelEnv):
    """Each agent acts from the first of its steps to the last, sees the time, and earns 1 an action."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, shifts=None, sizes=None, time_limit=False, render_mode=None):
        self.shifts, self.sizes = shifts or {"A": (0, 3), "B": (2, 7)}, sizes or {}
        self.possible_agents, self.time_limit, self.render_mode = list(self.shifts), time_limit, render_mode

    def observation_space(self, agent):
        return box(self.sizes.get(agent, 1))

    def action_space(self, agent):
        return spaces.Discrete(1 + self.sizes.get(agent, 1))

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed) if seed is not None else self.rng
        self.t = 0
        self.agents = self.on_shift()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = {agent: self.pay(agent, actions) for agent in actions}
        self.t += 1
        self.agents = self.on_shift()
        named = list(dict.fromkeys([*actions, *self.agents]))
        over, never = {agent: agent not in self.agents for agent in named}, dict.fromkeys(named, False)
        endings = (never, over) if self.time_limit else (over, never)
        return {a: self.observe(a) for a in named}, dict.fromkeys(named, 0) | rewards, *endings, {a: {} for a in named}

    def on_shift(self):
        return [agent for agent, (first, last) in self.shifts.items() if first <= self.t <= last]

    def observe(self, agent):
        return np.full(self.sizes.get(agent, 1), self.t, np.float32)

    def pay(self, agent, actions):
        return 1.0

    def render(self):
        return np.full((8, 8, 3), 20 * self.t, np.uint8)


class Pair(Shifts):
    """`small` earns 1 for action 0, and `large`, with larger spaces, for action 2. Noise makes every run differ."""

    def __init__(self, render_mode=None, crash_file=None):
        super().__init__({"small_0": (0, 3), "large_0": (0, 3)}, {"large_0": 2}, render_mode=render_mode)
        self.crash_file, self.total = crash_file, 0

    def observe(self, agent):
        return super().observe(agent) + np.float32(self.rng.random())

    def pay(self, agent, actions):
        self.total += 1
        if self.crash_file and self.total == 101 and not Path(self.crash_file).exists():
            Path(self.crash_file).touch()
            os._exit(7)
        return float(actions[agent] == {"small_0": 0, "large_0": 2}[agent])


class Strangers(Shifts):
    """One-step episodes, with a crowd whose names never come again."""

    def __init__(self, crowd=20):
        self.crowd, self.born, self.sizes, self.time_limit = crowd, 0, {}, False

    def reset(self, seed=None, options=None):
        self.shifts = {f"stranger_{self.born + index}": (0, 0) for index in range(self.crowd)}
        self.born += self.crowd
        return super().reset(0 if self.born == self.crowd else None)


class Spoilt(Shifts):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def observe(self, agent):
        spoilt = {"nan": np.float32([np.nan]), "shape": np.zeros(3)}.get(self.fault)
        return spoilt if spoilt is not None and (agent, self.t) == ("B", 5) else super().observe(agent)

    def pay(self, agent, actions):
        return float("nan") if (self.fault, agent) == ("reward", "B") else 1.0


class Duel(AECEnv):
    """A and B move in turn, `rounds` times each, and B's last move wins. Each sees the number of moves so far."""

    metadata, possible_agents = {}, ["A", "B"]

    def __init__(self, rounds=1, toll=0.0):
        super().__init__()
        self.rounds, self.toll = rounds, toll

    def observation_space(self, agent):
        return box()

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.float32([self.moves])

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.selector = ["A", "B"], 0, AgentSelector(["A", "B"])
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {"action_mask": np.int8([1, 0, 1])} for agent in self.agents}
        self.agent_selection = self.selector.reset()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert action in (0, 2)
        self.moves += 1
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = {"A": -self.toll, "B": 0}
        if self.moves == 2 * self.rounds:
            self.rewards, self.terminations = {"A": -1, "B": 1}, {"A": True, "B": True}
        self._accumulate_rewards()
        self.agent_selection = self.selector.next()
        return None


class Cues(Shifts):
    """Two agents, each with a `Cue` of its own."""

    task = Cue

    def __init__(self):
        self.cues = {"A": self.task(), "B": self.task()}
        self.possible_agents = list(self.cues)

    def observation_space(self, agent):
        return self.task.observation_space

    def action_space(self, agent):
        return self.task.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.cues)
        return self.by_agent(cue.reset(seed=seed and seed + n) for n, cue in enumerate(self.cues.values()))

    def step(self, actions):
        results = self.by_agent(cue.step(actions[agent]) for agent, cue in self.cues.items())
        self.agents = [agent for agent, over in results[2].items() if not over]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.cues, field, strict=True)) for field in zip(*results, strict=True))


class Aims(Cues):
    task = Aim
