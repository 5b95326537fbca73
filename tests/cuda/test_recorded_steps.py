"""Gradient steps that are replayed from CUDA graphs, and when they are not."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import checkpoint, run_toy
from torch import nn
from toys import toy

import simmaster
from simmaster.learn.handle import LearnerHandle
from simmaster.policy.cuda import captures
from simmaster.policy.cuda.recording import RecordedCalls

CUDA = torch.device("cuda")
ON_GPU = {"run.device": "cuda", "run.precision": "fp32", "env.count": 4}
SCHEDULED = {"algorithm.lr": [[0, 1e-3], [96, 1e-4]], "algorithm.max_grad_norm": [[0, 1], [96, 1e-3]]}
BRIEF = {"algorithm.segment_steps": 4, "algorithm.epochs": 2}
ON_POLICY = BRIEF | {"algorithm.entropy_coef": [[0, 0], [96, 5]], "algorithm.gamma": [[0, 0.99], [96, 0.1]]}
REPLAYED = {"algorithm.minibatch_size": 8, "algorithm.updates_per_step": 0.125, "algorithm.update_every": 16}
REPLAYED |= {"algorithm.learning_starts": 16, "algorithm.prioritized": True}
SAC = REPLAYED | {"algorithm.name": "sac", "policy.critics.hidden": [8], "algorithm.actor_every": 2}
SAC["algorithm.adam_epsilon"] = 1e-4  # A bias before batch norm has only rounding for a gradient.
FAMILIES = {
    "ppo, cnn": ("Mixed", ON_POLICY | {"algorithm.clip": [[0, 0.2], [96, 1e-4]]}),
    "ppo, lstm and masks": ("Cue", ON_POLICY | {"policy.recurrent": "lstm"}),
    "ppo, beta and adamw": ("Aim", ON_POLICY | {"policy.distribution": "beta", "algorithm.optimizer": "adamw"}),
    "impala, squashed": ("Aim", ON_POLICY | {"algorithm.name": "impala", "policy.distribution": "squashed_gaussian"}),
    "ba3c": ("Constant", ON_POLICY | {"algorithm.name": "ba3c"}),
    "sac": ("Aim", SAC),
    "sac, fixed temperature": ("Aim", SAC | {"algorithm.variant": "plain", "algorithm.entropy_per_dimension": None}),
    "dqn, masks": ("Cue", REPLAYED | {"algorithm.name": "dqn"}),
}


@pytest.fixture(autouse=True)
def early_captures(monkeypatch):
    monkeypatch.setattr("simmaster.policy.cuda.recording.PLAIN_CALLS", 1)


class OwnLoss(simmaster.PPO):
    def loss(self, policy, batch):
        return super().loss(policy, batch)


class Mixin(simmaster.Algorithm):
    def actor_critic_loss(self, *arguments):
        return super().actor_critic_loss(*arguments)


class WithMixin(simmaster.PPO, Mixin):
    pass


class OwnDefaults(simmaster.PPO):
    clip: float = 0.1


@pytest.mark.parametrize(("name", "settings"), FAMILIES.values(), ids=FAMILIES)
def test_replayed_steps_learn_what_plain_ones_do(gpu, monkeypatch, name, settings):
    def train(folder):
        run = {"env.id": toy(name), "run.steps": 96, "run.deterministic": True, "simulators.processes": 0}
        summary = simmaster.train(run, ON_GPU | SCHEDULED | settings | {"run.dir": folder})
        return summary["compute_path"], checkpoint(folder)[0]

    def start_with_graphs(self, *arguments, start=LearnerHandle.start):
        self.learner.use_cuda_graphs(self.resources)
        start(self, *arguments)

    plain_path, plain = train("plain")
    monkeypatch.setattr(LearnerHandle, "start", start_with_graphs)
    replayed_path, replayed = train("replayed")
    assert (plain_path, replayed_path) == ("torch", "CUDA graph")
    learned = [key for key in plain if key.startswith("default/") and plain[key].is_floating_point()]
    assert any("exp_avg" in key for key in learned)
    for key in learned:
        torch.testing.assert_close(replayed[key], plain[key], rtol=1e-3, atol=1e-5, msg=f"{key}: {{}}".format)


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        pytest.param({"algorithm.name": OwnDefaults}, "CUDA graph", id="other defaults"),
        pytest.param({"algorithm.name": OwnLoss}, "torch", id="the user's loss"),
        pytest.param({"algorithm.name": WithMixin}, "torch", id="the user's code after ours in the bases"),
        pytest.param({"policy.network": lambda space: nn.Linear(1, 4)}, "torch", id="the user's network"),
        pytest.param({"algorithm.optimizer": "rmsprop"}, "torch", id="another optimiser"),
        pytest.param({"run.compile": False}, "torch", id="turned off"),
    ],
)
def test_only_simmasters_own_code_is_captured_and_no_graph_outlives_its_run(graphs, settings, path):
    steps = 48 if path == "torch" else 192  # The last batches may have other sizes, and get no graph.
    assert run_toy("Constant", steps, ON_GPU | BRIEF | settings)["compute_path"] == path
    assert not graphs.alive


def test_a_hook_keeps_steps_plain(gpu):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert run_toy("Constant", 48, ON_GPU | BRIEF)["compute_path"] == "torch"


def test_a_replayed_step_that_is_not_finite_fails_the_run_and_spares_the_weights(gpu):
    overflowing = {"algorithm.value_coef": [[47, 1], [48, 1e300]], "run.dir": "out"}
    with pytest.raises(simmaster.RunError, match="update 4 is not finite"):
        run_toy("Constant", 96, ON_GPU | BRIEF | overflowing)
    assert all(tensor.isfinite().all() for tensor in checkpoint("out")[0].values())


def test_each_call_has_its_effect_once_and_results_that_last(graphs):
    calls, total = RecordedCalls(CUDA), torch.zeros(3, device=CUDA)
    rows = [torch.full((3,), number, device=CUDA) for number in (1.0, 2.0, 4.0, 8.0)]
    results = [calls(lambda row: total.add_(row).sum(), row) for row in [*rows, rows[-1]]]
    assert [result.item() for result in results] == [3, 9, 21, 45, 69]
    assert (graphs.made, graphs.replays) == (1, 3)


def test_layouts_that_keep_changing_get_only_a_few_graphs(graphs):
    calls = RecordedCalls(CUDA)
    for size in sorted([*range(1, 9)] * 3):
        assert calls(torch.sum, torch.ones(size, device=CUDA)).item() == size
    assert graphs.made == 4


def test_nothing_is_captured_on_a_gpu_that_is_nearly_full(graphs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1 << 30))
    calls = RecordedCalls(CUDA)
    assert [calls(torch.sum, torch.ones(2, device=CUDA)).item() for _ in range(3)] == [2] * 3
    assert graphs.made == 0


def test_a_capture_that_another_thread_holds_off_is_tried_again_later(graphs):
    calls, total = RecordedCalls(CUDA, patience=0.01), torch.zeros((), device=CUDA)

    def count_three():
        return [calls(total.add_, torch.ones((), device=CUDA)).item() for _ in range(3)]

    with ThreadPoolExecutor(1) as other:
        other.submit(captures.hold_off, CUDA).result()
        try:
            count_three()
        finally:
            other.submit(captures.allow).result()
    assert (total.item(), graphs.made) == (3, 0)
    assert (count_three(), graphs.made) == ([4, 5, 6], 1)
