"""Whole runs on every kind of space and network."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import any_space
from support import lines, run_toy
from toys import Anything

from simmaster import ConfigError, evaluate, load_policy


@pytest.mark.slow
@settings(max_examples=20)
@given(any_space(), any_space(), st.sampled_from(["ppo", "impala", "ba3c"]), st.sampled_from(["none", "gru", "lstm"]))
def test_any_spaces_train_and_their_policy_loads_and_acts(observations, actions, name, recurrent):
    changes = {"algorithm.name": name, "policy.recurrent": recurrent, "algorithm.segment_steps": 4, "env.count": 4}
    summary = run_toy(lambda: Anything(observation_space=observations, action_space=actions), 48, changes)
    assert summary["updates"] >= 2
    policy = load_policy(summary["run_dir"])
    assert (policy.observation_space, policy.action_space) == (observations, actions)
    assert all(actions.contains(policy.act(observations.sample(), greedy)) for greedy in (False, True))


def test_every_part_of_a_nested_mixed_action_learns_from_every_part_of_a_nested_observation():
    changes = {"simulators.processes": 1, "env.count": 16, "algorithm.lr": 2e-3, "run.stop_at_return": 2.6}
    assert run_toy("Mixed", 60_000, changes)["stop_reason"] == "stop_at_return"


def test_the_residual_network_learns():
    changes = {"policy.network": "impala_resnet", "algorithm.lr": 5e-4, "run.stop_at_return": 0.9}
    assert run_toy("Pictures", 20_000, changes, shape=(7, 7, 3))["stop_reason"] == "stop_at_return"


def test_a_network_given_as_an_object_learns_and_must_be_given_again():
    def network(space, width):
        return torch.nn.Sequential(torch.nn.Linear(space.n, width), torch.nn.Tanh())

    run_dir = run_toy("Offsets", 4000, {"policy.network": network, "policy.network_kwargs.width": 5})["run_dir"]
    with pytest.raises(ConfigError, match=r"policy\.network was a Python object"):
        load_policy(run_dir)
    assert load_policy(run_dir, network=network).act(10, greedy=True) == -1
    assert evaluate(run_dir, {"policy.network": network}, greedy=True)["return_mean"] == 1


@pytest.mark.parametrize("recurrent", ["gru", "lstm"])
@pytest.mark.parametrize(("toy", "kwargs"), [("FewLegal", {"where": "info"}), ("Constant", {}), ("Mixed", {})])
def test_without_lag_a_recurrent_policys_first_ratio_is_one(toy, kwargs, recurrent):
    changes = {"policy.recurrent": recurrent, "algorithm.max_lag": 0, "algorithm.epochs": 1, "algorithm.lr": 0.02}
    metrics = lines(run_toy(toy, 640, changes, **kwargs)["run_dir"], "metrics")
    assert metrics[-1]["updates"] >= 4
    assert max(abs(line["approx_kl"]) for line in metrics) < 1e-7
