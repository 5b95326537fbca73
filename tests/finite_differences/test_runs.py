"""Whole runs by finite differences."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from games import game
from hosts import started
from support import checkpoint, free_port, lines, onnx_runner, until
from toys import Toy, toy

from simmaster import ConfigError, evaluate, load_policy, train
from simmaster.finite_differences.return_buffer import ReturnBuffer
from simmaster.tools.check import check
from simmaster.wire.keys import keygen

pytestmark = pytest.mark.usefixtures("frequent_reports")
QUICK = {"algorithm": {"name": "finite_differences", "lr": 0.2, "noise_std": 0.3, "batch_size": 16}, "env.count": 16}
HERE = QUICK | {"simulators.processes": 0, "policy.network_kwargs.hidden": [4], "run.dir": "out"}


def test_a_run_learns_resumes_evaluates_and_exports():
    config = {"env.id": toy("Offsets"), "eval": {"episodes": 2}, **HERE}
    assert "perturbations" in check(config, {})["memory_bytes"]
    first = train(config, {"run.steps": 1000})
    result = train(config, {"run.steps": 4000, "algorithm.noise": "table", "algorithm.noise_table_size": 1e5})
    best = max(line["return"] for line in lines("out", "episodes"))
    assert 1000 <= first["steps"] < 1000 + 16
    assert result["updates"] > first["updates"] > 0
    assert evaluate("out", greedy=True)["return_mean"] == best
    assert (
        load_policy("out").act(10, greedy=True) == onnx_runner("out")({"observation": np.array([10])})["action"] == -1
    )
    assert {line["perturbed"] for line in lines("out", "episodes")} == {True, False}
    assert lines("out", "eval")[-1]["steps"] == result["steps"]


def test_an_endless_episode_is_capped_and_equal_returns_move_nothing():
    train(
        {"env": {"id": toy("Toy"), "kwargs": {"length": -1}}, **HERE},
        {"algorithm.episode_timestep_limit": 5, "run.steps": 600},
    )
    (before, _), (after, _) = checkpoint("out", "step-000000000000.safetensors"), checkpoint("out")
    assert {(line["return"], line["length"]) for line in lines("out", "episodes")} == {(5, 5)}
    assert after["default/updates"] > 2
    assert all(torch.equal(before[name], after[name]) for name in before if ".actor." in name or ".heads." in name)


def test_masks_are_kept_to_and_params_reach_the_environments():
    class Told(Toy):
        def reset(self, *, seed=None, options=None):
            self.level = (options or {}).get("level", 0)
            return super().reset(seed=seed)

        def info(self):
            return {"action_mask": [False, True]}

        def pay(self, action):
            assert action == 1
            return self.level

    def teach(run, metrics):
        run.set_env_params({"level": 2})

    result = train({"env.id": Told, **HERE}, {"run.stop_at_return": 6, "run.seconds": 60}, teach)
    assert (result["stop_reason"], checkpoint("out")[1]["masked"]) == ("stop_at_return", {"default": True})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"env.id": game("Duel")}, "several agents"),
        ({"run.deterministic": True}, r"run\.deterministic"),
        ({"master.class": "a:B"}, "master"),
        ({"algorithm.gamma": 0.9}, "a key of ppo"),
        ({"algorithm.novelty": True, "algorithm.eval_prob": 0}, "eval_prob cannot be 0"),
        ({"env.id": lambda: gymnasium.make_vec("CartPole-v1", 16), "algorithm.episode_timestep_limit": 5}, "vector"),
        ({"algorithm.name": "finite_diferences"}, "^override: algorithm.name cannot be [^\n]*$"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(changes, named):
    with pytest.raises(ConfigError, match=named):
        train({"env.id": "CartPole-v1", **HERE}, changes)


@pytest.mark.slow
@pytest.mark.faults
def test_a_remote_worker_outlives_its_master_keeps_its_returns_and_takes_up_another_experiment(monkeypatch):
    def workers():
        return [child.pid for child in remote_host.children() if child.name() != "sh"]

    keygen("keys")
    first_messages, add = [], ReturnBuffer.add
    monkeypatch.setattr(
        ReturnBuffer, "add", lambda self, sent: (sent.edition < 0 and first_messages.append(sent)) or add(self, sent)
    )
    listening = {"launcher": "none", "listen": f"tcp://127.0.0.1:{free_port()}", "keys": "keys", "max_restarts": 0}
    config = {"env.id": "CartPole-v1", **QUICK, "simulators": listening, "run.dir": "out", "run.steps": 1e9}
    with started("simulate", "--connect", listening["listen"], "--keys", "keys", "--processes", 1) as remote_host:
        first = train(config, callbacks=lambda run, metrics: run.stop())
        [worker] = workers()
        second = train(config, callbacks=lambda run, metrics: run.stop())
        other = {"env.id": "Pendulum-v1", "run.dir": "other", "algorithm.episode_timestep_limit": 9}
        third = train(config, other, lambda run, metrics: run.stop())
        assert workers() == [worker]
        assert 0 < first["updates"] < second["updates"]
        assert third["return_mean"] < 0
        fresh, kept, foreign = first_messages
        assert (fresh.steps, kept.steps > 0, kept.experiment) == (0, True, foreign.experiment)
        assert lines("other", "metrics")[-1].get("dropped_returns/foreign", 0) == len(foreign.returns)
        assert len(lines("out", "episodes")) >= first["episodes"] + len(kept.returns)
        remote_host.terminate()
        assert remote_host.wait(20) == 143


@pytest.mark.slow
@pytest.mark.faults
def test_a_worker_that_hangs_is_shown_and_restarted():
    settings = {"env.kwargs": {"fault": "hang", "at": 200}, "simulators": {"processes": 1, "timeout_seconds": 2}}
    train({"env.id": toy("Faulty"), **QUICK, "run.dir": "out"}, settings, until(lambda: lines("out", "restarts")))
    assert "in misbehave" in lines("out", "restarts")[0]["cause"]


@pytest.mark.slow
def test_cartpole_is_learned_with_the_shipped_config():
    assert train("fd-cartpole.yaml", {"run.stop_at_return": 475})["stop_reason"] == "stop_at_return"


@pytest.mark.parametrize(
    ("route", "score"), [([7] * 200, 203), ([3] * 60 + [7] * 140, 497), ([1] * 200, -210), ([6] * 200, 203)]
)
def test_the_trap_pays_203_straight_ahead_and_497_the_long_way(route, score):
    with closing(gymnasium.make("simmaster/Trap-v0", render_mode="rgb_array")) as env:
        env.reset()
        before = env.render()
        steps = [env.step(action) for action in route]
        assert sum(reward for _, reward, *_ in steps) == score
        assert [truncated for *_, truncated, _ in steps] == [False] * 199 + [True]
        assert all(env.observation_space.contains(observation) for observation, *_ in steps)
        assert (env.render() != before).any()
