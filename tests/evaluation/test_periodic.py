"""Evaluation beside training, kept checkpoints, and what robots need."""

import os
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import checkpoint, lines, onnx_runner, run_toy, slow, summary
from toys import Toy

from simmaster import ConfigError, RunError, evaluate, load_policy, make_policy, train


class Place(Toy):
    """Shows and pays its `value`. It holds an address of its own, as one would hold a licence."""

    def __init__(self, context, folder, value=1.0, length=3):
        super().__init__(value=value, length=length, licence=socket.socket(socket.AF_UNIX), context=context)
        self.licence.bind(f"\0{folder[-80:]}/{context.index}")
        self.log = Path(folder, f"{context.mode}-{context.index}")

    def observe(self):
        return np.float32([self.value])

    def pay(self, action):
        return self.value

    def close(self):
        self.log.write_text(str(self.total))
        self.licence.close()


@pytest.mark.parametrize("processes", [0, *slow(1)])
def test_evaluation_has_its_own_environments_and_log_and_moves_no_statistic(tmp_path, processes):
    changes = {"every_steps": 500, "episodes": 3, "env": {"kwargs": {"value": 1000, "length": 2}}}
    result = run_toy(Place, 2000, {"eval": changes, "simulators.processes": processes}, folder=str(tmp_path))
    evaluations, episodes = lines(result["run_dir"], "eval"), lines(result["run_dir"], "episodes")
    assert processes or len(evaluations) >= 2  # A simulator process may finish while this thread is held up.
    assert evaluations[-1]["updates"] == result["updates"]
    assert all(line["returns"] == [2000] * 3 for line in evaluations)
    assert (result["eval_return_mean"], {line["return"] for line in episodes}) == (2000, {3})
    tensors, _ = checkpoint(result["run_dir"])
    assert [tensors[f"default/policy.inputs.0.normalizer.{key}"].item() for key in ("mean", "count")] == [
        1,
        result["steps"],
    ]
    assert sum(int(path.read_text()) for path in tmp_path.glob("train-*")) == result["steps"]
    assert sorted(path.name for path in tmp_path.glob("eval-*")) == ["eval-10", "eval-8", "eval-9"]
    assert "eval/return_mean" in Path(result["run_dir"], "report.html").read_text()


def test_an_evaluation_in_this_process_does_not_reseed_the_training_environments():
    class Sampling(Toy):
        length = 1

        def observe(self):
            return self.observation_space.sample()

        def pay(self, action):
            return float(self.observation_space.sample()[0])

    episodes = lines(run_toy(Sampling, 3000, {"eval.every_steps": 100})["run_dir"], "episodes")
    assert len({line["return"] for line in episodes}) > 0.99 * len(episodes)


def test_a_snapshot_is_labelled_with_the_steps_at_which_it_was_taken():
    config = {"env": {"id": Toy, "count": 4}, "algorithm": {"segment_steps": 8, "epochs": 1}}
    changes = {"run.steps": 3000, "run.keep_every_steps": 50, "simulators.processes": 1}
    run_dir = train(config, changes, lambda run, metrics: time.sleep(0.2))["run_dir"]
    for path in Path(run_dir, "checkpoints").iterdir():
        tensors, facts = checkpoint(run_dir, path.name)
        assert facts["steps"] - tensors["default/steps"] <= 3 * 32


class Contrary(Toy):
    length = 1

    def pay(self, action):
        return float(action == self.wanted)


def test_the_best_checkpoint_is_the_one_that_evaluated_best_and_kept_ones_stay():
    changes = {"eval": {"every_steps": 100, "episodes": 100, "env.kwargs.wanted": 1}, "run.keep_every_steps": 1000}
    run_dir = run_toy(Contrary, 3000, {**changes, "run.checkpoint_seconds": 0.01, "algorithm.lr": 1e-3}, wanted=0)[
        "run_dir"
    ]
    evaluations, (tensors, facts) = lines(run_dir, "eval"), checkpoint(run_dir, "best.safetensors")
    [best] = [line for line in evaluations if line["updates"] == tensors["default/updates"]]
    assert facts["best_return_mean"] == best["return_mean"] == max(line["return_mean"] for line in evaluations)
    assert best["return_mean"] > evaluations[-1]["return_mean"] + 0.1
    assert evaluate(run_dir, {"env.id": Contrary}, episodes=100, best=True)["returns"] == best["returns"]
    kept = sorted(int(path.stem[5:]) // 1000 for path in Path(run_dir, "checkpoints").glob("kept-*"))
    assert (len(kept) >= 2, kept[-1], len(set(kept))) == (True, 3, len(kept))


def test_an_episode_that_never_ends_is_scored_as_it_stands():
    changes = {"eval": {"episodes": 2, "max_steps": 50, "env.kwargs.length": None}}
    assert run_toy("Toy", 50, changes)["eval_return_mean"] == 50


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "gearbox"), pytest.param("hang", "(?s)silent for 3 s.*in misbehave", marks=pytest.mark.slow)],
)
def test_a_failed_evaluation_is_named_and_leaves_a_checkpoint(fault, cause):
    changes = {"eval.env.kwargs": {"fault": fault, "at": 2}, "simulators": {"processes": 1, "timeout_seconds": 3}}
    changes["simulators.max_restarts"] = 0
    with pytest.raises(RunError, match=cause):
        run_toy("Faulty", 100, {**changes, "run.dir": "out"}, fault="none", at=-1)
    assert summary("out")["error"].startswith("the evaluation failed")
    assert checkpoint("out")[1]["steps"] >= 100


@pytest.mark.slow
def test_a_failed_evaluation_is_played_again_in_a_new_process():
    class Fragile(Toy):
        def __init__(self, context):
            super().__init__(mode=context.mode)

        def pay(self, action):
            if self.mode == "eval" and not Path("died").exists():
                Path("died").touch()
                os._exit(7)
            return 1

    result = run_toy(Fragile, 100, {"eval.episodes": 1, "simulators.processes": 1, "run.dir": "out"})
    [restart] = lines("out", "restarts")
    assert (restart["process"], restart["cause"]) == ("the evaluation", "it exited with code 7")
    assert (result["status"], result["restarts"], result["eval_return_mean"]) == ("finished", 1, 3)
    assert checkpoint("out")[1]["restarts"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": "CartPole-v1"}, "eval.env: the environment's spaces are"),
        ({"id": "CartPol-v1"}, "eval.env: .*no environment 'CartPol-v1'"),
        ({"kwarg": {}}, "Did you mean 'eval.env.kwargs'"),
    ],
)
def test_an_unfit_evaluation_is_refused_before_the_run(changes, message):
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 100, {"eval.env": changes, "run.dir": "out"})
    assert not Path("out").exists()


class Privileged(Toy):
    """Pays its secret whatever is done, and 1 more for echoing what the actor sees."""

    observation_space = spaces.Dict(seen=spaces.Discrete(2), secret=spaces.Box(0, 5, (1,)))
    length = 1

    def observe(self):
        self.seen, self.secret = self.np_random.integers(2), 5 * self.np_random.integers(2)
        return {"seen": self.seen, "secret": np.float32([self.secret])}

    def pay(self, action):
        return float(self.secret + (action == self.seen))


@pytest.mark.slow
def test_a_critic_only_entry_moves_the_value_and_is_needed_neither_to_act_nor_by_the_export():
    run_dir = run_toy(Privileged, 5000, {"policy.critic_only": ["secret"]})["run_dir"]
    policy = load_policy(run_dir)
    assert 4 < policy.value({"seen": 0, "secret": [5]}) - policy.value({"seen": 0, "secret": [0]}) < 6
    assert [policy.act({"seen": seen}, greedy=True) for seen in (0, 1)] == [0, 1]
    assert onnx_runner(run_dir)({"observation.seen": np.array([0, 1])})["action"].tolist() == [0, 1]


@pytest.mark.parametrize("keys", [{}, {"recurrent": "lstm"}, {"network": "impala_resnet"}, {"network": "users"}])
def test_a_critic_only_entry_never_changes_the_action(keys):
    class Net(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(torch.cat([part.flatten(1) for part in batch.values()], 1))

    if keys.get("network") == "users":
        keys = {"network": lambda space: Net(spaces.flatdim(space), 8)}
    space = spaces.Dict(arm=spaces.Box(-1, 1, (3,)), map=spaces.Box(0, 255, (20, 20, 1), np.uint8))
    policy, plays = make_policy(space, spaces.Box(-1, 1, (2,)), critic_only=["map"], **keys), []
    for shade in (0, 255):
        policy.reset(seed=0)
        seen = {"arm": [0.1, 0.2, 0.3], "map": np.full((20, 20, 1), shade)}
        plays.append((policy.value(seen), [policy.act(seen).tolist() for _ in range(3)]))
    assert plays[0][0] != plays[1][0]
    assert plays[0][1] == plays[1][1]


@pytest.mark.parametrize(
    ("keys", "message"), [(["secert"], "Did you mean 'secret'"), (["seen", "secret"], "something to see")]
)
def test_wrong_critic_only_keys_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        make_policy(Privileged.observation_space, Privileged.action_space, critic_only=keys)


def test_an_evaluation_that_no_process_lives_to_finish_is_put_together_from_several():
    changes = {"eval": {"episodes": 3, "env.count": 1, "env.kwargs.at": 25}, "simulators.processes": 1}
    result = run_toy("Faulty", 50, changes | {"run.dir": "out"}, fault="exit", at=-1)
    assert (result["status"], result["restarts"]) == ("finished", 3)
    assert [line["lengths"] for line in lines("out", "eval")] == [[10] * 3]


def test_a_short_run_is_evaluated_along_the_way_by_default():
    run_toy("Toy", 2500, {"eval.episodes": 1, "algorithm.epochs": 1, "run.dir": "out"})
    assert len(lines("out", "eval")) > 1
