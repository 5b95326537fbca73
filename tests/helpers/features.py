"""A config for any set of features. As a program, it is one rank of `test_pairs.py`."""

import json
import os
import sys
from pathlib import Path

from games import game
from own import own
from replayed import SMALL
from toys import toy

from simmaster import train
from simmaster.runtime import recorder

GRADIENTS = ["ppo", "impala", "ba3c"]
OFF_POLICY = ["sac", "dqn"]
TARGET = 1.6
"""Chance is 1, and with no memory the best is 1.5."""


def config_for(features, folder):
    """The task always has a Dict, and masks if its actions are discrete. The caller brings any remote host or ranks."""
    config = {"env.id": toy("Cue"), "env.count": 16, "simulators.processes": 0, "run.dir": folder}
    config |= {"policy.network_kwargs": {"hidden": [16]}, "policy.recurrent_size": 16}
    for name in {*GRADIENTS} & {*features}:
        config["algorithm"] = {"name": name, "lr": 0.02, "segment_steps": 4, "epochs": 2, "gamma": 0.5}
    for name in {*OFF_POLICY} & {*features}:
        del config["policy.network_kwargs"]
        config |= SMALL[name] | {"algorithm.name": name, "algorithm.updates_per_step": 0.2, "algorithm.epsilon": 0.1}
        config |= {"algorithm.learning_starts": 350, "algorithm.gamma": 0.5, "algorithm.target_tau": 0.1}
    if "sac" in features:
        config |= {"env.id": toy("Aim"), "algorithm.actor_every": 1, "algorithm.epsilon": 0}
    if "finite_differences" in features:
        config["algorithm"] = {"name": "finite_differences", "lr": 0.3, "noise_std": 0.5, "batch_size": 100}
    if "recurrence" in features:
        config["policy.recurrent"] = "gru"
    if "own_policy" in features:  # It is recurrent.
        config = {key: value for key, value in config.items() if not key.startswith("policy.")}
        config["policy.class"] = own("Remembering")
    if "policies" in features:
        second = {"agents": "B", "train": "ranks" not in features}
        config |= {
            "env.id": game("Aims" if "sac" in features else "Cues"),
            "policies": {"a": {"agents": "A"}, "b": second},
        }
    if "deterministic" in features:
        config["run.deterministic"] = True
    if "remote" in features:
        config |= {"simulators.launcher": "none", "simulators.listen": "tcp://127.0.0.1:0"}
        del config["simulators.processes"]
    return config


def begin_and_resume(features, folder):
    """The summaries of a short local run, and of its continuation to the target."""
    first = train(config_for({*features} - {"remote"}, folder), {"run.steps": 400})
    return [first, train(config_for(features, folder), {"run.steps": 200_000, "run.stop_at_return": TARGET})]


if __name__ == "__main__":
    recorder._REPORT_SECONDS = 0.05
    rank, cases = os.environ["RANK"], json.loads(sys.argv[1])
    Path(f"rank-{rank}.json").write_text(json.dumps([begin_and_resume(case, folder) for folder, case in cases.items()]))
