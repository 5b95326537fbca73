import os
import random
import time
from pathlib import Path

import gymnasium
import pytest
import torch
from support import checkpoint, lines, run_toy, wait_for
from toys import Erratic
from wandering import wandering

from simmaster import ConfigError, TrainingMaster, train
from simmaster.launch.limits import usable_cores
from simmaster.learn.fused import FusedUpdate
from simmaster.learn.learner import Learner

EXACT = {"run.deterministic": True, "env.count": 6, "algorithm.epochs": 2, "algorithm.minibatch_size": 32}


def outcome(env, processes, settings, steps=700):
    erratic = {"env.wrappers": [{"id": Erratic}], "simulators.processes": processes}
    result = run_toy(env, steps, {**EXACT, **erratic, **settings}, **{} if ":" in env else {"max_episode_steps": 20})
    episodes = [(line["steps"], line["return"]) for line in lines(result["run_dir"], "episodes")]
    return result["weights_sha256"], result["steps"], episodes


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (wandering("Walk"), {}),
        pytest.param(
            "CartPole-v1",
            {"algorithm.max_lag": 0, "policy.recurrent": "gru", "env.count": 5, "simulators.groups": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "Pendulum-v1",
            {"algorithm.max_lag": 2, "algorithm.name": "impala", "algorithm.batch_size": 80, "simulators.groups": 4},
            marks=pytest.mark.slow,
        ),
        ("CartPole-v1", {"run.stop_at_return": 1, "run.return_window": 30}),
    ],
)
def test_the_weights_follow_from_the_seed_and_not_from_timing_or_processes(monkeypatch, env, settings):
    update, chance = Learner.update, random.SystemRandom()
    monkeypatch.setattr(Learner, "update", lambda *given: time.sleep(chance.choice([0, 0, 0.1])) or update(*given))
    first = outcome(env, 0, settings)
    assert outcome(env, 1, settings) == outcome(env, 2, settings) == first
    assert outcome(env, 0, {**settings, "run.seed": 1})[0] != first[0]


@pytest.mark.slow
def test_pong_repeats_with_a_learner_on_several_threads(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(2))
    settings = {"run.deterministic": True, "run.steps": 768, "env.count": 2, "algorithm.segment_steps": 128}
    settings["algorithm.epochs"], threads, backward = 8, set(), FusedUpdate.backward
    monkeypatch.setattr(FusedUpdate, "backward", lambda *args: threads.add(torch.get_num_threads()) or backward(*args))
    digests = {train("atari.yaml", {**settings, "simulators.processes": n})["weights_sha256"] for n in (0, 2)}
    assert (len(digests), max(threads)) == (1, min(2, usable_cores()))


def test_acting_goes_on_during_an_update(monkeypatch):
    heard, update = [], Learner.update

    class Listening(TrainingMaster):
        def _shape_rewards(self, batch):
            heard.extend(batch.client[batch.acted])

    def patient(self, *given):
        wait_for(lambda: len(heard) >= min(500, 96 * (self.updates + 2) - 6))  # The whole of the next batch.
        return update(self, *given)

    monkeypatch.setattr(Learner, "update", patient)
    result = run_toy("Toy", 500, {**EXACT, "master.class": Listening})
    assert checkpoint(result["run_dir"])[0]["default/steps"] == result["steps"] >= 500


def test_outside_simulators_are_refused():
    with pytest.raises(ConfigError, match=r"run\.deterministic .* simulators\.listen"):
        run_toy("Toy", 10, {**EXACT, "simulators.listen": "tcp://127.0.0.1:5555"})
    assert not Path("runs").exists()


def test_more_processes_than_its_own_choice_of_vectors_is_refused_in_those_words():
    settings = {"run.deterministic": True, "env.count": 16, "simulators.processes": 9}
    with pytest.raises(ConfigError, match=r"run\.deterministic makes 8 vector environments"):
        run_toy(lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs), 100, settings)
