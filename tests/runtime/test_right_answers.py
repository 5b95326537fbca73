"""Whole runs on environments whose right answers are known."""

import numpy as np
import pytest
import torch
from support import lines, trained_policy
from toys import toy

from simmaster import train
from simmaster.learn.learner import Learner
from simmaster.wire.layout import ROOT

QUICK = {"env.count": 8, "algorithm.segment_steps": 16, "algorithm.epochs": 4, "algorithm.lr": 5e-3}


def run(name, steps, settings=None, **kwargs):
    return train({"env": {"id": toy(name), "kwargs": kwargs}, "run.steps": steps}, {**QUICK, **(settings or {})})


@pytest.fixture
def learned(monkeypatch):
    """The batches that reach the learner."""
    batches, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, s, *rest: batches.append(s) or update(self, s, *rest))
    return batches


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("time_limit", "low", "high"), [(True, 9.7, 10.3), (False, 2.3, 3.3)])
def test_a_time_limit_is_not_a_death(time_limit, low, high, normalize):
    settings = {"algorithm.gamma": 0.9, "algorithm.normalize_returns": normalize, "algorithm.lr": 0.01}
    policy = trained_policy(run("Constant", 12_000, settings, time_limit=time_limit)["run_dir"])
    assert low < policy.value({ROOT: torch.ones(1, 1)}, None) < high


@pytest.mark.parametrize("name", ["impala", "ba3c"])
def test_the_other_algorithms_bootstrap_time_limits_and_learn(name):
    settings = {"algorithm.name": name, "algorithm.gamma": 0.9, "algorithm.lr": 0.01}
    policy = trained_policy(run("Constant", 12_000, settings)["run_dir"])
    assert 9.5 < policy.value({ROOT: torch.ones(1, 1)}, None) < 10.5
    assert run("Offsets", 4000, settings)["return_mean"] > 0.9


def test_the_reset_is_never_a_transition(learned):
    summary = run("Toy", 600)
    assert sum(batch.rows for batch in learned) == summary["steps"]
    for batch in learned:
        seen = batch.observation[ROOT][..., 0]
        assert set(seen[batch.valid]) == {0, 1, 2}
        assert (batch.terminated == (seen == 2)).all()
        assert (batch.first == (seen == 0)).all()
        assert (seen[1:] == (seen[:-1] + 1) % 3)[batch.valid[1:]].all()
    assert {(line["return"], line["length"]) for line in lines(summary["run_dir"], "episodes")} == {(3, 3)}


def test_a_time_limit_bootstraps_from_the_final_observation_not_the_next_first(learned):
    settings = {"algorithm.lr": 0, "algorithm.normalize_returns": False, "policy.normalize_observations": False}
    policy = trained_policy(run("Toy", 200, settings, time_limit=True)["run_dir"])
    for batch in learned:
        expected = policy.value({ROOT: torch.from_numpy(batch.observation[ROOT][batch.valid] + 1)}, None)
        np.testing.assert_allclose(batch.next_value[batch.valid], expected, atol=1e-5)
    assert learned[0].truncated.any()


def test_scores_are_whole_games_unclipped(learned):
    summary = run("Lives", 600, {"env.atari": {"clip_rewards": True, "life_loss": True}})
    assert {(line["return"], line["length"]) for line in lines(summary["run_dir"], "episodes")} == {(150, 15)}
    assert (learned[0].reward == 1).all()
    assert set(learned[0].observation[ROOT][learned[0].terminated].ravel()) == {4, 9, 14}


@pytest.mark.parametrize("use_global", [False, True])
def test_every_environment_and_seed_starts_differently_and_a_rerun_the_same(use_global):
    def firsts(seed, processes):
        settings = {"env.count": 4, "run.seed": seed, "simulators.processes": processes, "simulators.groups": 4}
        episodes = lines(run("RandomStart", 4000, settings, use_global=use_global)["run_dir"], "episodes")
        return {line["client"].rpartition("/")[2]: line["return"] for line in reversed(episodes)}

    zero, one = firsts(0, 1), firsts(1, 1)
    assert len({*zero.values(), *one.values()}) == 8
    assert firsts(0, 1) == zero
    assert use_global or firsts(0, 2) == firsts(0, 0) == zero


def test_discrete_spaces_may_start_anywhere():
    summary = run("Offsets", 4000)
    policy = trained_policy(summary["run_dir"])
    greedy = policy.step({ROOT: torch.tensor([10, 11])}, None, None, torch.zeros(2, 3)).action
    assert policy.head.decode(greedy)[ROOT].tolist() == [-1, -1]
    assert summary["return_mean"] > 0.9


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_float64_values_are_cast_and_actions_have_the_declared_dtype(dtype):
    assert run("Doubles", 5000, dtype=dtype)["return_mean"] > 0.8


def test_infinite_and_empty_ranges_get_finite_actions_within_them():
    returns = [line["return"] for line in lines(run("OddBounds", 8000)["run_dir"], "episodes")]
    assert np.mean(returns[-200:]) > np.mean(returns[:200]) + 0.7


@pytest.mark.parametrize("shape", [(40, 60, 3), (3, 40, 60), (3, 3, 8)])
def test_images_are_learned_in_any_layout(shape):
    assert run("Pictures", 4000, {"algorithm.lr": 1e-3}, shape=shape)["return_mean"] > 0.85


def test_cartpole_is_learned_with_the_shipped_config():
    assert train("cartpole.yaml", {"run.stop_at_return": 300, "run.steps": 2e5})["stop_reason"] == "stop_at_return"
