"""A small task and a config for any set of features. As a program, it is one rank of `test_pairs.py`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from games import Shifts
from gymnasium import spaces
from toys import Toy

from simmaster import train
from simmaster.runtime import recorder

TARGET = 1.6
"""Chance is 1, and with no memory the best is 1.5."""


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


class Cues(Shifts):
    """Two agents, each with a `Cue` of its own."""

    def __init__(self):
        self.cues = {"A": Cue(), "B": Cue()}
        self.possible_agents = list(self.cues)

    def observation_space(self, agent):
        return Cue.observation_space

    def action_space(self, agent):
        return Cue.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.cues)
        return self.by_agent(cue.reset(seed=seed and seed + n) for n, cue in enumerate(self.cues.values()))

    def step(self, actions):
        results = self.by_agent(cue.step(actions[agent]) for agent, cue in self.cues.items())
        self.agents = [agent for agent, over in results[2].items() if not over]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.cues, field, strict=True)) for field in zip(*results, strict=True))


def config_for(features, folder):
    """The task always has masks and a Dict. The caller brings any lender or ranks."""
    config = {"env.id": f"{__file__}:Cue", "env.count": 16, "simulators.processes": 0, "run.dir": folder}
    config |= {"policy.network_kwargs": {"hidden": [16]}, "policy.recurrent_size": 16}
    for name in {"ppo", "impala", "ba3c"} & {*features}:
        config["algorithm"] = {"name": name, "lr": 0.02, "segment_steps": 4, "epochs": 2, "gamma": 0.5}
    if "finite_differences" in features:
        config["algorithm"] = {"name": "finite_differences", "lr": 0.3, "noise_std": 0.5, "batch_size": 100}
    if "recurrence" in features:
        config["policy.recurrent"] = "gru"
    if "policies" in features:
        second = {"agents": "B", "train": "ranks" not in features}
        config |= {"env.id": f"{__file__}:Cues", "policies": {"a": {"agents": "A"}, "b": second}}
    if "deterministic" in features:
        config["run.deterministic"] = True
    if "remote" in features:
        config |= {"simulators.launcher": "none", "simulators.listen": "tcp://127.0.0.1:0"}
        del config["simulators.processes"]
    return config


def begin_and_resume(features, folder):
    """The summaries of a short run, and of its continuation to the target."""
    config = config_for(features, folder)
    return [train(config, {"run.steps": 400}), train(config, {"run.steps": 200_000, "run.stop_at_return": TARGET})]


if __name__ == "__main__":
    recorder._REPORT_SECONDS = 0.05
    rank, cases = os.environ["RANK"], json.loads(sys.argv[1])
    Path(f"rank-{rank}.json").write_text(json.dumps([begin_and_resume(case, folder) for folder, case in cases.items()]))
