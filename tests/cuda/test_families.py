"""Every family of algorithm trains, resumes and evaluates on a GPU: the real one, or else the stand-in."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from jobs import changed, make_job, same
from own import own
from support import checkpoint, run_toy
from torch import nn
from toys import toy

import simmaster
from simmaster.service.store import TrainerStore
from simmaster.service.trainers import Trainers

ON_GPU = {"run.device": "cuda", "env.count": 4, "run.dir": "out"}
BRIEF = {"algorithm.segment_steps": 4, "algorithm.epochs": 2}
REPLAYED = {"algorithm.minibatch_size": 16, "algorithm.updates_per_step": 0.1, "algorithm.update_every": 16}
FINITE_DIFFERENCES = {"algorithm.name": "finite_differences", "algorithm.batch_size": 4}


class WithDropout(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


class NoisyPPO(simmaster.PPO):
    def setup(self, policy):
        self.head = nn.Linear(policy.feature_size, 1)

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        error = batch.mean((self.head(batch.features).squeeze(-1) - torch.randn_like(batch.reward)).square())
        return loss + error, metrics | {"error": error}


USERS_OWN = BRIEF | {"policy.network": WithDropout, "algorithm.name": NoisyPPO}
FAMILIES = {
    "ppo, time limits": ("Constant", BRIEF | {"algorithm.kl_target": 0.01}),
    "ppo, continuous": ("OddBounds", BRIEF),
    "ppo, cnn and nested spaces": ("Mixed", BRIEF),
    "ppo, lstm and masks": ("Cue", BRIEF | {"policy.recurrent": "lstm"}),
    "ppo, the user's network and loss": ("Constant", USERS_OWN),
    "ppo, the user's policy": ("Cue", BRIEF | {"policy.class": own("Remembering")}),
    "ppo, beta and adamw": ("Mixed", BRIEF | {"policy.distribution": "beta", "algorithm.optimizer": "adamw"}),
    "ppo, squashed and rmsprop": (
        "Mixed",
        BRIEF | {"policy.distribution": "squashed_gaussian", "algorithm.optimizer": "rmsprop"},
    ),
    "impala, gru": ("Constant", BRIEF | {"algorithm.name": "impala", "policy.recurrent": "gru"}),
    "impala, resnet": ("Mixed", BRIEF | {"algorithm.name": "impala", "policy.network": "impala_resnet"}),
    "ba3c": ("Constant", BRIEF | {"algorithm.name": "ba3c"}),
    "sac": ("Aim", REPLAYED | {"algorithm.name": "sac", "policy.critics.hidden": [8], "algorithm.prioritized": True}),
    "dqn, gru and masks": ("Cue", REPLAYED | {"algorithm.name": "dqn", "policy.recurrent": "gru"}),
    "finite differences": ("FarFromZero", FINITE_DIFFERENCES | {"algorithm.optimizer": "adam"}),
    "finite differences, novelty": ("Cue", FINITE_DIFFERENCES | {"algorithm.novelty": True, "algorithm.zeta_size": 4}),
}


def train(env, steps, settings):
    return simmaster.train({"env.id": env, "run.steps": steps, "simulators.processes": 0}, ON_GPU | settings)


def assert_trains_resumes_and_evaluates(env, settings):
    first, second = (train(env, steps, settings) for steps in (32, 96))
    assert [(run["status"], run["device"]) for run in (first, second)] == [("finished", "cuda:0")] * 2
    assert 0 < first["updates"] < second["updates"]
    assert first["weights_sha256"] != second["weights_sha256"]
    code = {"env.id": env} | ({"policy.network": WithDropout} if settings is USERS_OWN else {})
    assert math.isfinite(simmaster.evaluate("out", code | {"run.device": "cuda"}, episodes=2)["return_mean"])


@pytest.mark.parametrize(("name", "settings"), FAMILIES.values(), ids=FAMILIES)
def test_it_trains_resumes_and_evaluates(gpu, name, settings):
    assert_trains_resumes_and_evaluates(toy(name), settings)


def test_self_play_trains_resumes_and_evaluates(gpu):
    pytest.importorskip("pettingzoo")
    from games import Duel

    pool = {"pool": 2, "every_steps": 32, "latest": 0}
    assert_trains_resumes_and_evaluates(Duel, BRIEF | {"policies.default.self_play": pool})
    assert len({name.split(".")[1] for name in checkpoint("out")[0] if "/pool." in name}) == 2


def test_a_run_may_be_started_from_a_stream_of_the_callers_own(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        assert train(toy("Constant"), 32, BRIEF)["updates"]


def test_replayed_graphs_act_with_the_weights_that_are_learned(graphs):
    result = run_toy("Pictures", 1536, {"run.device": "cuda", "algorithm.lr": 1e-3}, shape=[16, 16, 1])
    assert graphs.replays >= 1536 / 8
    assert result["return_mean"] > 0.75  # Chance earns 0.5.


@pytest.mark.parametrize(("name", "settings"), [("Mixed", BRIEF), ("Constant", USERS_OWN)], ids=["cnn", "random loss"])
def test_a_deterministic_run_repeats_whatever_the_gpu_drew_before(gpu, name, settings):
    digests = set()
    for folder in ("first", "second"):
        torch.rand(1, device="cuda")
        digests.add(train(toy(name), 48, settings | {"run.deterministic": True, "run.dir": folder})["weights_sha256"])
    assert len(digests) == 1


def test_the_service_gives_equal_bits_for_equal_jobs(gpu):
    job = changed(make_job(), "config", device="cuda")
    assert same(
        *(Trainers(TrainerStore(Path(tempfile.mkdtemp(dir=".")))).run("worker", job)["weights"] for _ in range(2))
    )
