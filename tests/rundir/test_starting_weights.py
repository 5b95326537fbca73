"""Weights in and out: `policy.save`, `policy.load`, `load_strict` and `freeze`."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from own import Plain, own
from support import run_toy
from torch import nn
from toys import Toy

from simmaster import ConfigError, evaluate, load_policy, make_policy, train

CARTPOLE = gymnasium.make("CartPole-v1")
SPACES = CARTPOLE.observation_space, CARTPOLE.action_space
NET = "import torch\n\ndef make(space): return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh())\n"


def started_from(states):
    return {key.removeprefix("policy."): each for key, each in states[0].items() if key.startswith("policy.")}


def network(space):
    return nn.Sequential(nn.Linear(1, 16), nn.BatchNorm1d(16), nn.Tanh())


class Sides(Toy):
    """Shows −1 or 1, and pays for the action `wanted` on that side."""

    length, wanted = 1, (0, 1)

    def observe(self):
        self.side = self.np_random.integers(2)
        return np.float32([2 * self.side - 1])

    def pay(self, action):
        return float(action == self.wanted[self.side])


class MoreSides(Sides):
    action_space, wanted = spaces.Discrete(5), (4, 2)

    def observe(self):
        return 3 * super().observe() + 1


@pytest.mark.parametrize(
    "keys",
    [
        {"network_kwargs": {"activation": "gelu", "layer_norm": True}, "recurrent": "gru", "share_network": True},
        {"class": own("Plain"), "kwargs": {"width": 5}},
        {"network": "net.py:make", "share_network": False},
    ],
    ids=["shipped", "class", "network"],
)
def test_a_saved_policy_loads_plays_and_starts_a_run_with_its_own_settings(states, monkeypatch, keys):
    Path("net.py").write_text(NET)
    policy = make_policy(*SPACES, **keys)
    policy.save(path := Path("deep/policy.safetensors").absolute())
    monkeypatch.chdir("deep")
    loaded = load_policy(path)
    assert loaded.value([1, 2, 3, 4]) == policy.value([1, 2, 3, 4])
    assert safetensors.torch.load_file(path).keys() == policy.module.state_dict().keys()
    assert evaluate(path, {"env.id": "CartPole-v1"}, episodes=2)["return_mean"] > 5
    for steps in (128, 256):
        run_toy("CartPole-v1", steps, {"policy.load": path, "run.dir": "out"})
    assert all(torch.equal(started_from(states)[name], each) for name, each in policy.module.named_parameters())
    assert load_policy("out").policy_keys == loaded.policy_keys


def test_a_saved_policy_is_checked_and_its_code_needs_trust(monkeypatch):
    Path("net.py").write_text(NET)
    make_policy(*SPACES, network="net.py:make").save("policy.safetensors")
    shutil.copy("policy.safetensors", "copy.safetensors")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("stranger").absolute()))
    for way in (load_policy, lambda path: run_toy("CartPole-v1", 99, {"policy.load": path})):
        with pytest.raises(ConfigError, match=r"policy\.network: .*--trust"):
            way("policy.safetensors")
    assert load_policy("policy.safetensors", trust=True).act([0] * 4) in (0, 1)
    Path("copy.safetensors").write_bytes(Path("copy.safetensors").read_bytes()[:-1] + b"!")
    with pytest.raises(ConfigError, match="do not match its checksum"):
        load_policy("copy.safetensors")


@pytest.mark.slow
def test_weights_that_were_trained_by_hand_keep_the_scaling_that_they_were_trained_under():
    policy, seen = make_policy(*SPACES), torch.randn(256, 4) * 0.1
    optimizer = torch.optim.Adam(policy.module.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        (-policy.module(seen, (seen[:, 2] + seen[:, 3] > 0).long()).log_prob.mean()).backward()
        optimizer.step()
    policy.save("by-hand.safetensors")
    run_toy("CartPole-v1", 512, {"policy.load": "by-hand.safetensors", "algorithm.lr": 0, "run.dir": "out"})
    expected = policy.probabilities([0, 0, 0.1, 0])
    assert expected[1] > 0.9
    np.testing.assert_array_equal(load_policy("out").probabilities([0, 0, 0.1, 0]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plain_file_may_hold_the_policys_parameters(states, dtype):
    weights = {name: each.detach().to(dtype) for name, each in make_policy(*SPACES).module.named_parameters()}
    safetensors.torch.save_file(weights, "plain.safetensors", {"format": "pt"})
    run_toy("CartPole-v1", 128, {"policy.load": "plain.safetensors"})
    assert all(torch.equal(started_from(states)[name], each.float()) for name, each in weights.items())
    with pytest.raises(ConfigError, match=r"does not say what network .* Give it as policy\.load"):
        load_policy("plain.safetensors")


def test_a_plain_file_may_hold_only_the_users_network(states):
    weights = network(None).state_dict()
    safetensors.torch.save_file(weights, "net.safetensors")
    run_toy("Toy", 128, {"policy": {"load": "net.safetensors", "network": network, "share_network": False}})
    for tower in ("actor", "critic"):
        assert all(torch.equal(started_from(states)[f"{tower}.encoder.module.{k}"], v) for k, v in weights.items())


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "muon"])
def test_a_frozen_encoder_is_unchanged_to_the_bit_while_a_new_head_learns_another_task(caplog, optimizer):
    run_toy(Sides, 2000, {"policy.network": network, "run.dir": "old"})
    policy = {"network": network, "load": "old", "load_strict": False, "freeze": "actor.encoder"}
    settings = {"policy": policy, "algorithm.optimizer": optimizer, "run.dir": "new", "algorithm.lr": 0.02}
    if optimizer == "muon":
        with pytest.raises(ConfigError, match="muon is for hidden layers' weights, but none is trained"):
            run_toy(MoreSides, 128, settings)
        return
    assert run_toy(MoreSides, 128, settings)["return_mean"] < 0.5
    assert "Of another shape: heads.0.logits.weight ([2, 16] there, [5, 16] here)" in caplog.text
    assert "Fresh, since they valued another task: returns.count" in caplog.text
    assert run_toy(MoreSides, 50_000, settings | {"run.stop_at_return": 0.95})["stop_reason"] == "stop_at_return"
    old, new = (load_policy(run, network=network).get_weights() for run in ("old", "new"))
    frozen = [name for name in old if name.startswith(("actor.encoder.", "inputs."))]
    assert {"actor.encoder.module.1.running_mean", "inputs.0.normalizer.mean"} < set(frozen)
    assert all(old[name].tobytes() == new[name].tobytes() for name in frozen)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [{"name": "ppo"}, {"name": "finite_differences", "batch_size": 4}], ids=str)
def test_only_what_is_named_is_frozen(algorithm):
    torch.manual_seed(0)
    make_policy(*SPACES).save("first.safetensors")
    policy = {"load": "first.safetensors", "freeze": ["*.mlp.0", "heads.*.bias"]}
    config = {"env": {"id": "CartPole-v1", "count": 4}, "algorithm": algorithm, "policy": policy}
    train(config, {"run.steps": 1000, "run.dir": "out", "simulators.processes": 0})
    before, after = (dict(load_policy(each).module.named_parameters()) for each in ("first.safetensors", "out"))
    same = {name for name in before if torch.equal(before[name], after[name]) and name.startswith(("actor", "heads"))}
    assert same == {"actor.encoder.mlp.0.weight", "actor.encoder.mlp.0.bias", "heads.0.logits.bias"}


def test_a_resume_may_thaw_what_was_frozen():
    def encoder():
        return load_policy("out").get_weights()["actor.encoder.mlp.2.weight"].tobytes()

    seen = []
    for steps, frozen in ((128, ["actor"]), (256, ["actor"]), (384, [])):
        run_toy("CartPole-v1", steps, {"policy.freeze": frozen, "run.dir": "out"})
        seen.append(encoder())
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("value_head.bias"), "Not in the file: .*value_head.bias"),
        (lambda weights: weights.update(extra=torch.ones(1)), "Not in the policy: extra"),
        (
            lambda weights: weights.update({"value_head.bias": torch.ones(2)}),
            r"value_head.bias \(\[2\] there, \[1\] here",
        ),
        (lambda weights: weights["value_head.bias"].fill_(torch.nan), "not finite, in value_head.bias"),
        (lambda weights: weights.clear(), r"Its names must be those of `policy\.module\.state_dict\(\)`"),
    ],
)
def test_weights_that_do_not_fit_are_named(change, message):
    change(weights := dict(make_policy(*SPACES).module.state_dict()))
    safetensors.torch.save_file(weights, "plain.safetensors")
    with pytest.raises(ConfigError, match=f"(?s)^policy.load: .*{message}"):
        run_toy("CartPole-v1", 128, {"policy.load": "plain.safetensors"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"freeze": "encoder"}, r"no parameter has a name like 'encoder'. Did you mean '\*encoder\*'"),
        ({"freeze": "actor.encodr"}, "Did you mean 'actor.encoder'"),
        ({"freeze": "*"}, "policy.freeze leaves no parameter to train"),
        ({"load": "weights.pt"}, "Pickles are never read"),
    ],
)
def test_a_mistaken_key_says_what_to_do(keys, message):
    torch.save({}, "weights.pt")
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 128, {"policy": keys})


def test_each_argument_that_is_not_given_comes_with_the_weights():
    make_policy(*SPACES, network_kwargs={"activation": nn.ELU, "hidden": [7]}).save("elu.safetensors")
    run_toy("CartPole-v1", 128, {"policy": {"load": "elu.safetensors", "network_kwargs.hidden": [7]}, "run.dir": "out"})
    assert load_policy("out").policy_keys["network_kwargs"] == {"activation": "ELU", "hidden": [7]}


def test_settings_come_with_the_weights_of_a_class_that_was_a_python_object():
    mine = type("Mine", (Plain,), {})
    keys = {"class": mine, "kwargs": {"width": 3}, "distribution": "squashed_gaussian"}
    run_toy("Pendulum-v1", 128, {"policy": keys, "run.dir": "old"})
    run_toy("Pendulum-v1", 128, {"policy": {"class": mine, "load": "old"}, "run.dir": "new"})
    assert load_policy("new", overrides={"policy.class": mine}).policy_keys.items() >= keys.items()


@pytest.mark.slow
def test_finite_difference_workers_play_the_policy_that_was_loaded():
    """The Beta's head has another size than the Gaussian's, so the wrong one could not take the weights."""
    env = gymnasium.make("Pendulum-v1")
    make_policy(env.observation_space, env.action_space, distribution="beta").save("beta.safetensors")
    make_policy(env.observation_space, env.action_space, class_=own("Plain")).save("class.safetensors")
    config = {"env": {"id": "Pendulum-v1", "count": 4}, "algorithm": {"name": "finite_differences", "batch_size": 4}}
    config |= {"simulators.processes": 0, "run.steps": 2000}
    assert train(config, {"policy.load": "beta.safetensors"})["updates"] > 0
    with pytest.raises(ConfigError, match=r"cannot be used with policy\.class, which comes with policy\.load"):
        train(config, {"policy.load": "class.safetensors"})


def test_a_new_input_gets_statistics_and_a_frozen_layer_that_was_not_loaded_is_named(caplog):
    class Seeing(Toy):
        observation_space = spaces.Dict(eye=spaces.Box(0, 1, (16, 16, 1)))

        def observe(self):
            return self.observation_space.sample()

    class Feeling(Seeing):
        observation_space = spaces.Dict(**Seeing.observation_space, touch=spaces.Box(400, 600, (2,)))

    run_toy(Seeing, 128, {"run.dir": "old"})
    run_toy(Feeling, 128, {"policy": {"load": "old", "load_strict": False, "freeze": "*.join"}, "run.dir": "new"})
    np.testing.assert_allclose(load_policy("new").get_weights()["inputs.1.normalizer.shift"], 500, atol=30)
    assert "Frozen but not loaded, so they stay as they were first drawn: actor.encoder.join.0.weight" in caplog.text
