"""Whole runs on environments whose right answers are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import checkpoint, command, lines, onnx_runner, run_toy
from toys import FewLegal, toy

from simmaster import RunError, evaluate, load_policy, train
from simmaster.spaces.leaves import ROOT


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(("time_limit", "low", "high"), [(True, 9.7, 10.3), (False, 2.3, 3.3)])
def test_a_time_limit_is_not_a_death(time_limit, low, high, normalize):
    falling = [[6000, 0.01], [12_000, 0]]  # At a constant rate, the value keeps swinging about the answer.
    settings = {"algorithm.gamma": 0.9, "algorithm.normalize_returns": normalize, "algorithm.lr": falling}
    settings |= {"env.count": 25, "algorithm.segment_steps": 5}
    policy = load_policy(run_toy("Constant", 12_000, settings, time_limit=time_limit)["run_dir"])
    assert low < policy.value([1]) < high


@pytest.mark.parametrize("name", ["impala", "ba3c"])
@pytest.mark.slow
def test_the_other_algorithms_bootstrap_time_limits_and_learn(name):
    settings = {"algorithm.name": name, "algorithm.gamma": 0.9, "algorithm.lr": 0.01}
    settings |= {"env.count": 25, "algorithm.segment_steps": 5}
    policy = load_policy(run_toy("Constant", 12_000, settings)["run_dir"])
    assert 9.5 < policy.value([1]) < 10.5
    assert run_toy("Offsets", 4000, settings)["return_mean"] > 0.9


def test_the_reset_is_never_a_transition(learned):
    summary = run_toy("Toy", 600)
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
    policy = load_policy(run_toy("Toy", 200, settings, time_limit=True)["run_dir"])
    for batch in learned:
        expected = [policy.value(seen + 1) for seen in batch.observation[ROOT][batch.valid]]
        np.testing.assert_allclose(batch.next_value[batch.valid], expected, atol=1e-5)
    assert learned[0].truncated.any()


def test_scores_are_whole_games_unclipped(learned):
    summary = run_toy("Lives", 600, {"env.atari": {"clip_rewards": True, "life_loss": True}})
    assert {(line["return"], line["length"]) for line in lines(summary["run_dir"], "episodes")} == {(150, 15)}
    assert (learned[0].reward == 1).all()
    assert set(learned[0].observation[ROOT][learned[0].terminated].ravel()) == {4, 9, 14}


@pytest.mark.parametrize("use_global", [False, True])
@pytest.mark.slow
def test_every_environment_and_seed_starts_differently_and_a_rerun_the_same(use_global):
    def firsts(seed, processes):
        settings = {"env.count": 4, "run.seed": seed, "simulators.processes": processes, "simulators.groups": 4}
        settings |= {"algorithm.segment_steps": 4, "algorithm.epochs": 1, "run.steps": 20_000}
        env = {"id": toy("RandomStart"), "kwargs": {"use_global": use_global}}
        result = train({"env": env}, settings, lambda run, metrics: len(first_returns(run.dir)) == 4 and run.stop())
        return first_returns(result["run_dir"])

    def first_returns(run_dir):
        return {line["client"].rpartition("/")[2]: line["return"] for line in reversed(lines(run_dir, "episodes"))}

    zero, one = firsts(0, 1), firsts(1, 1)
    assert len({*zero.values(), *one.values()}) == 8
    assert firsts(0, 1) == zero
    assert use_global or firsts(0, 2) == firsts(0, 0) == zero


def test_discrete_spaces_may_start_anywhere():
    summary = run_toy("Offsets", 4000)
    policy = load_policy(summary["run_dir"])
    assert [policy.act(seen, greedy=True) for seen in (10, 11)] == [-1, -1]
    assert onnx_runner(summary["run_dir"])({"observation": np.array([10, 11])})["action"].tolist() == [-1, -1]
    assert summary["return_mean"] > 0.9


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_float64_values_are_cast_and_actions_have_the_declared_dtype(dtype):
    assert run_toy("Doubles", 5000, dtype=dtype)["return_mean"] > 0.8


@pytest.mark.slow
def test_infinite_and_empty_ranges_get_finite_actions_within_them():
    returns = [line["return"] for line in lines(run_toy("OddBounds", 8000)["run_dir"], "episodes")]
    assert np.mean(returns[-200:]) > np.mean(returns[:200]) + 0.7


@pytest.mark.parametrize(
    ("shape", "given", "shown"),
    [
        ((40, 60, 3), "auto", "last"),
        ((3, 40, 60), "auto", "first"),
        ((3, 3, 8), "auto", "first"),
        ((3, 3, 8), "channels_last", "last"),
    ],
)
def test_images_are_learned_in_any_layout_which_is_shown(shape, given, shown, capsys):
    env = {"id": toy("Pictures"), "kwargs": {"shape": shape}, "count": 8}
    settings = {"policy.image_layout": given, "algorithm.segment_steps": 16, "algorithm.lr": 1e-3, "run.steps": 8000}
    config = {"env": env, "simulators.processes": 0, "run.stop_at_return": 0.85}
    assert train(config, settings, progress=True)["stop_reason"] == "stop_at_return"
    assert f"uint8{list(shape)} (channels_{shown})" in capsys.readouterr().out


@pytest.mark.parametrize("episodes", [2, 400])
def test_evaluation_does_not_favour_short_episodes(episodes):
    run_dir, tries = run_toy("Lopsided", 100, {"env.count": 16})["run_dir"], 400 // episodes // 4 or 1
    returns = [x for seed in range(tries) for x in evaluate(run_dir, episodes=episodes, seed=seed)["returns"]]
    assert len(returns) == episodes * tries
    assert 35 < np.mean(returns) < 65


@pytest.mark.parametrize("where", ["info", "observation"])
def test_no_illegal_action_is_taken_in_training_evaluation_or_the_export(where):
    run_dir = run_toy("FewLegal", 1500, {"simulators.processes": 1}, where=where)["run_dir"]
    assert (
        evaluate(run_dir, episodes=40)["lengths"] == evaluate(run_dir, episodes=40, greedy=True)["lengths"] == [3] * 40
    )
    exported, policy, env = onnx_runner(run_dir), load_policy(run_dir), FewLegal(where)
    for seed in range(40):
        seen, info = env.reset(seed=seed)
        inputs = (
            {f"observation.{key}": part[None] for key, part in seen.items()}
            if not info
            else {"observation": seen[None], "action_mask": env.mask[None] > 0}
        )
        [action] = exported(inputs)["action"]
        assert env.mask[action]
        assert action == policy.act(seen, greedy=True, action_mask=info.get("action_mask"))


@pytest.mark.parametrize("where", ["info", "observation"])
def test_an_empty_mask_on_a_live_step_is_named(where):
    with pytest.raises(RunError, match=r"environment \d at its step 7: the action_mask is empty"):
        run_toy("FewLegal", 1000, where=where, empty_at=7)


@pytest.mark.slow
def test_statistics_travel_with_the_checkpoint_and_the_export_and_playing_leaves_them_alone():
    run_dir = run_toy("FarFromZero", 4000)["run_dir"]
    before = {path: path.read_bytes() for path in Path(run_dir).rglob("*.*")}
    assert json.loads(command("eval", run_dir, "--greedy", "--episodes", 50, "--json").stdout)["return_mean"] == 1
    assert onnx_runner(run_dir)({"observation": np.float32([[999], [1001]])})["action"].tolist() == [0, 1]
    assert before == {path: path.read_bytes() for path in Path(run_dir).rglob("*.*")}
    weights = (policy := load_policy(run_dir)).get_weights()
    assert [policy.act([seen], greedy=True) for seen in [1001] * 50 + [999]] == [1] * 50 + [0]
    np.testing.assert_equal(policy.get_weights(), weights)


@pytest.mark.parametrize(("name", "recurrent"), [("ppo", "gru"), ("ppo", "lstm"), ("impala", "gru"), ("ppo", "none")])
def test_a_cue_is_repeated_five_steps_later_with_a_memory_and_by_chance_without(name, recurrent):
    settings = {"algorithm.name": name, "policy.recurrent": recurrent, "env.count": 32, "algorithm.epochs": 2}
    settings |= {"algorithm.lr": 2e-3, "algorithm.entropy_coef": 0.05}  # Or IMPALA may settle on one answer first.
    steps, settings["run.stop_at_return"] = 20_000 if recurrent == "none" else 200_000, 0.97
    run_dir = run_toy("simmaster/Recall-v0", steps, settings, cues=2, delay=5)["run_dir"]
    score = evaluate(run_dir, episodes=300, greedy=True)["return_mean"]
    assert 0.38 < score < 0.62 if recurrent == "none" else score == 1


def test_numpy_scalars_a_transposed_observation_and_any_info_survive(learned):
    run_dir = run_toy("Untidy", 300, {"simulators.processes": 1})["run_dir"]
    seen = learned[0].observation[ROOT][0, 0]
    assert (seen.dtype, seen.tolist(), set(learned[0].reward.ravel())) == (np.int16, [[0, 3], [1, 4], [2, 5]], {0.25})
    assert lines(run_dir, "episodes")[0]["info"] == evaluate(run_dir)["info"] == {"success": 1, "cost.fuel": 3}
    assert lines(run_dir, "metrics")[-1]["info/success"] == 1


@pytest.mark.parametrize(("fault", "field"), [("nan", r"observation\[0\]"), ("inf", "reward")])
def test_one_bad_number_is_named_and_reaches_no_weight(fault, field):
    with pytest.raises(RunError, match=rf"environment \d at its step 100: the {field} is not finite"):
        run_toy("Faulty", 10_000, {"run.dir": "out"}, fault=fault, at=100)
    tensors, _ = checkpoint("out")
    assert tensors["default/updates"] > 0
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_cartpole_is_learned_with_the_shipped_config():
    assert train("cartpole.yaml", {"run.stop_at_return": 300, "run.steps": 2e5})["stop_reason"] == "stop_at_return"
