"""`policies:`, from the config to the tools that open the run."""

import json
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from games import Duel, Pair, Shifts, game
from gymnasium import spaces
from PIL import Image
from support import checkpoint, command, lines, run_toy

from simmaster import ConfigError, evaluate, export, load_policy, train
from simmaster.learn.learner import Learner
from simmaster.tools.check import check

TWO = {"policies.one.agents": "small_*", "policies.two.agents": "large_*"}
OWN = {"policies.two.network_kwargs.hidden": [5], "policies.two.algorithm": {"name": "impala", "lr": 0.02}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    settings = {**TWO, **OWN, "run.dir": folder, "eval": {"every_steps": 3000, "episodes": 4}}
    return run_toy(game("Pair"), 6000, settings)["run_dir"]


def weights(run_dir, name):
    return {key: t for key, t in checkpoint(run_dir)[0].items() if key.startswith(f"{name}/policy.")}


def test_each_policy_learns_its_own_task_with_its_own_settings(run):
    last = lines(run, "metrics")[-1]
    assert min(last["policies/one/return_mean"], last["policies/two/return_mean"]) > 3.5
    assert (last["policies/one/lr"], last["policies/two/lr"]) == (5e-3, 0.02)
    assert ("policies/one/clip_fraction" in last, "policies/two/clip_fraction" in last) == (True, False)
    assert last["policies/one/steps"] + last["policies/two/steps"] == last["steps"]
    assert lines(run, "eval")[-1]["policies"]["two"]["return_mean"] > 3.5
    assert load_policy(run, "two").get_weights()["heads.0.logits.weight"].shape == (3, 5)


def test_the_tools_take_a_policys_name(run):
    import onnxruntime

    result = evaluate(run, greedy=True, policy="two", random="small_*", episodes=20, video="a.gif")
    assert (result["policy"], result["returns"]) == ("two", [4.0] * 20)
    assert 1 < result["agents"]["small_0"] < 3
    with Image.open("a.gif") as film:
        assert film.n_frames == 5
    export(run, "two.onnx", policy="two")
    assert onnxruntime.InferenceSession("two.onnx").run(None, {"observation": np.ones((1, 2), "f4")})[0] == [2]
    assert "Mean return of two 4" in command("eval", run, "--greedy").stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (load_policy, "several policies. Set `name` to one of: one, two"),
        (lambda run: load_policy(run, "tow"), "Did you mean 'two'"),
        (lambda run: export(run, "a.onnx"), "--policy"),
        (lambda run: evaluate(run, random="nobody"), "'nobody' matches none"),
        (lambda run: evaluate(run, random="small_0"), "every agent of the policy one"),
        (lambda run: evaluate(run, {"env.id": "CartPole-v1"}), "made for several agents"),
    ],
)
def test_a_tool_names_what_it_lacks(run, call, message):
    with pytest.raises(ConfigError, match=message):
        call(run)


def test_a_frozen_policy_keeps_the_weights_and_network_that_it_loaded(run, learned):
    shutil.copytree(run, "source")
    settings = {**TWO, "policies.two.load": "source", "policies.two.train": False, "run.dir": "out"}
    run_toy(game("Pair"), 1000, settings)
    shutil.rmtree("source")
    result = run_toy(game("Pair"), 2000, settings)
    torch.testing.assert_close(weights("out", "two"), weights(run, "two"), rtol=0, atol=0)
    assert (result["policies"]["one"]["updates"], result["policies"]["two"]["updates"]) == (len(learned), 0)
    assert result["policies"]["two"]["return_mean"] > 3.5


def test_a_resume_carries_each_policy_on_and_may_swap_the_frozen_one():
    run_toy(game("Pair"), 1024, {**TWO, "policies.two.train": False, "run.dir": "out"})
    before = checkpoint("out")[0]
    run_toy(game("Pair"), 2048, {**TWO, "policies.one.train": False, "run.dir": "out"})
    after = checkpoint("out")[0]
    assert all(torch.equal(after[key], before[key]) for key in before if key.startswith("one/"))
    assert before["two/updates"] == 0 < after["two/updates"]
    assert abs(after["two/steps"] - 512) <= 8  # Each run may overshoot by a step of each client.
    with pytest.raises(ConfigError, match=r"policies\.two\.recurrent from 'none' to 'gru'"):
        run_toy(game("Pair"), 4096, {**TWO, "policies.two.recurrent": "gru", "run.dir": "out"})
    with pytest.raises(ConfigError, match="with the policies two, one, so it cannot be resumed with small, large"):
        run_toy(game("Pair"), 4096, {"run.dir": "out"})


def test_a_resume_may_change_the_lead_whatever_the_networks_and_then_scores_anew():
    class Sighted(Shifts):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (20, 20, 1), np.uint8) if agent == "A" else super().observation_space(agent)

        def observe(self, agent):
            return np.zeros((20, 20, 1), np.uint8) if agent == "A" else super().observe(agent)

    each, shared = {"a": {"agents": "A"}, "b": {"agents": "B"}}, {"run.dir": "out", "run.return_window": 4}
    run_toy(Sighted, 200, {"policies": dict(reversed(each.items())), **shared})
    assert checkpoint("out")[1]["best_return_mean"] == 6
    run_toy(Sighted, 400, {"policies": each, **shared})
    assert checkpoint("out")[1]["best_return_mean"] == 4


def test_a_shared_load_brings_each_policys_network(run):
    run_toy(game("Pair"), 100, {**TWO, "policy.load": run, "policies.two.train": False, "run.dir": "out"})
    torch.testing.assert_close(weights("out", "two"), weights(run, "two"), rtol=0, atol=0)


def test_the_saved_config_starts_the_same_run(run):
    again = train(Path(run, "config.yaml"), {"run.steps": 6000, "run.dir": shutil.copytree(run, "copy")})
    assert again["weights_sha256"] == json.loads(Path(run, "summary.json").read_text())["weights_sha256"]


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ({"one": {"agents": "small_*"}}, "no pattern matches the agent 'large_0'"),
        ({"one": {"agents": "small_*"}, "two": {"agents": "*_0"}}, "'small_0' is matched by policies.one.agents and"),
        ({"one": {"agents": "*"}}, "policies.one cannot play both 'small_0', whose .* and 'large_0'"),
        ({"one": {"agents": ["*", "huge_*"]}}, r"policies.one.agents: 'huge_\*' matches none"),
        ({"smal": {"train": False}}, "Did you mean 'small'"),
        ({"small": {"train": False}, "large": {"train": False}}, "nothing would learn"),
        ({"small": {"self_play": True}}, "nobody to play against"),
        ({"small": {"lr": 1}}, "Did you mean 'policies.small.algorithm.lr'"),
        ({"small": {"algorithm": {"epoch": 1}}}, "Did you mean 'policies.small.algorithm.epochs'"),
        ({"small": {"network": "nature_cnn"}}, "policies.small.network: nature_cnn needs images"),
        ({"small": {"load": "nowhere"}}, "policies.small.load: "),
        ({"small": {"load_name": "a"}}, "policies.small.load_name is set, but no `load`"),
        ({"small": {"algorithm": "impala"}}, "Did you mean policies.small.algorithm.name"),
        ({"a/b": {"agents": "*"}}, "'a/b'"),
    ],
)
def test_a_wrong_entry_is_refused_by_name_and_writes_nothing(policies, message):
    with pytest.raises(ConfigError, match=message):
        run_toy(Pair, 100, {"policies": policies})
    assert not list(Path().glob("runs/*"))


def test_policies_need_several_agents():
    with pytest.raises(ConfigError, match="CartPole-v1 has one agent"):
        run_toy("CartPole-v1", 100, {"policies.one.agents": "*"})


def test_check_tells_of_each_policy():
    found = check(
        {"env.id": game("Shifts"), "policies.a.agents": "A", "policies.b": {"agents": "B", "train": False}}, {}
    )
    facts = {name: (own["train"], own["random_play"]["return_mean"]) for name, own in found["policies"].items()}
    assert facts == {"a": (True, 4), "b": (False, 6)}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Pair, {"policies.large.algorithm.max_lag": 0}),
        (Shifts, {"policies.default.self_play.every_steps": 100}),
        (Duel, {"policies.a.agents": "A", "policies.b.agents": "B", "env.kwargs.rounds": 3}),
    ],
)
def test_deterministic_weights_depend_on_no_timing_or_processes(monkeypatch, env, settings):
    update, chance = Learner.update, random.SystemRandom()
    monkeypatch.setattr(Learner, "update", lambda *given: time.sleep(chance.choice([0, 0, 0.05])) or update(*given))
    exact = {**settings, "run.deterministic": True, "env.count": 5, "algorithm.epochs": 1, "algorithm.segment_steps": 8}
    digests = {run_toy(env, 900, {**exact, "simulators.processes": n})["weights_sha256"] for n in (0, 2)}
    assert len(digests) == 1
