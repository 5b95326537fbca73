"""A config for any set of features. As a program, it is one rank of `test_pairs.py`."""

import json
import os
import sys
from pathlib import Path

from feature_toys import Fetch, Steer, demonstrate, feature_toy
from games import game
from own import own
from replayed import SMALL
from toys import Aim, Cue, toy

from simmaster import train
from simmaster.runtime import recorder

GRADIENTS = ["ppo", "impala", "ba3c"]
OFF_POLICY = ["sac", "dqn"]
TARGET = 1.6
"""Chance is 1, and with no memory the best is 1.5."""
EPISODES_SHOWN = 32


def config_for(features, folder):
    """The task always has a Dict, and masks if its actions are discrete. The caller brings any remote host or ranks."""
    config = {"env.id": toy("Cue"), "env.count": 16, "simulators.processes": 0, "run.dir": folder}
    config |= {"policy.network_kwargs": {"hidden": [16]}, "policy.recurrent_size": 16}
    for name in {*GRADIENTS} & {*features}:
        config["algorithm"] = {"name": name, "lr": 0.02, "segment_steps": 4, "epochs": 2, "gamma": 0.5}
        if "tensor" in features:  # With no lag, it would learn the task before the resume.
            config["algorithm"]["lr"] = 0.005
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
    if "hindsight" in features:
        config |= {"env.id": feature_toy(task_of(features).__name__), "algorithm.hindsight": True}
        config["run.return_window"] = 600  # It goes on for long enough to learn the goal that is never desired.
        if "dqn" in features:
            config["algorithm.epsilon"] = 0.4
    if "tensor" in features:
        config |= {"env.id": feature_toy("Copies"), "env.kwargs.task": task_of(features).__name__}
    if "optimizer" in features:
        config["algorithm.optimizer"] = feature_toy("Anchored")
        if {*OFF_POLICY} & {*features}:  # So that it has a state before the resume.
            config["algorithm.learning_starts"] = 150
    if "weights" in features:
        config |= {"policy.load": given(features, "weights"), "policy.freeze": [frozen_in(features)]}
    if "demonstrations" in features:
        config["demonstrations"] = {"dataset": given(features, "dataset"), "clone_epochs": 40, "clone_lr": 0.03}
    if "policies" in features:
        second = {"agents": "B", "train": "ranks" not in features}
        config["policies"] = {"a": {"agents": "A"}, "b": second}
        if "hindsight" in features:
            config["env.id"] = feature_toy("Fetches")
        elif "tensor" not in features:
            config["env.id"] = game("Aims" if "sac" in features else "Cues")
    if "deterministic" in features:
        config["run.deterministic"] = True
    if "remote" in features:
        config |= {"simulators.launcher": "none", "simulators.listen": "tcp://127.0.0.1:0"}
        del config["simulators.processes"]
    return config


def task_of(features):
    """The toy that one agent plays."""
    discrete, continuous = (Fetch, Steer) if "hindsight" in features else (Cue, Aim)
    return continuous if "sac" in features else discrete


def frozen_in(features):
    return "cell.weight_ih" if "own_policy" in features else "*encoder*.0"


def given(features, what):
    return f"given/{'-'.join(sorted({*features} - {'remote'}))}/{what}"


def prepare(features):
    """Make what a run starts from: the weights of a short run with another seed, and a dataset."""
    if "weights" in features:
        plain = {*features} - {"weights", "demonstrations", "optimizer", "remote", "ranks"}
        train(config_for(plain, given(features, "weights")), {"run.steps": 128, "run.seed": 7})
    if "demonstrations" in features:
        demonstrate(task_of(features)(), Path(given(features, "dataset")), EPISODES_SHOWN)


def begin_and_resume(features, folder):
    """The summaries of a short local run, and of its continuation to the target."""
    first = train(config_for({*features} - {"remote"}, folder), {"run.steps": 400})
    return [first, train(config_for(features, folder), {"run.steps": 200_000, "run.stop_at_return": TARGET})]


if __name__ == "__main__":
    recorder._REPORT_SECONDS = 0.05
    rank, cases = os.environ["RANK"], json.loads(sys.argv[1])
    Path(f"rank-{rank}.json").write_text(json.dumps([begin_and_resume(case, folder) for folder, case in cases.items()]))
