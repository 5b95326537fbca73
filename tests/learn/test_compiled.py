"""Only the slow tests run a C++ compiler. In the quick ones, torch interprets the traced graph instead."""

import copy
import dataclasses
import logging
import os
import pickle
import random
import signal
import tempfile
import threading
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces
from torch import nn

from simmaster import PPO
from simmaster.algorithms.algorithm import Algorithm
from simmaster.algorithms.ba3c import BA3C
from simmaster.algorithms.impala import Impala
from simmaster.algorithms.minibatch import StepsWithTargets, select_segments
from simmaster.config.schema import PolicyConfig
from simmaster.learn.compiled import building
from simmaster.learn.compiled import objective as compiled
from simmaster.learn.compiled.constants import NotCompilable, constants_of, difference
from simmaster.learn.compiled.graph import GraphFile
from simmaster.learn.compiled.objective import STEPS_BETWEEN_CHECKS, TRIAL_STEPS, CompiledObjective
from simmaster.learn.objective import Objective
from simmaster.policy.actor_critic import ActorCritic
from simmaster.spaces.description import Spaces

SEGMENTS = 16
INDEX = torch.arange(SEGMENTS // 2)
VECTORS = Spaces(spaces.Box(-5, 5, (3,)), spaces.Discrete(2))
WEIGHT = 1.0
tuning = ModuleType("tuning")
tuning.weight = 1.0


class Auxiliary(PPO):
    aux_coef: float = 1.0
    factor = 1.0

    def setup(self, policy):
        self.head, self.unused = nn.Linear(policy.feature_size, 1), nn.Linear(1, 1)
        self.options = SimpleNamespace(weights=[1.0], scale=torch.ones(()), squash=torch.tanh)

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        error = batch.mean((self.options.squash(self.head(batch.features)).squeeze(-1) - batch.info["x"]).square())
        weight = self.aux_coef * self.factor * self.options.weights[0] * self.options.scale * WEIGHT * tuning.weight
        return loss + weight * error, {**metrics, "error": error, "aux_coef": self.aux_coef}


class Child(Auxiliary):
    def loss(self, policy, batch):
        return super().loss(policy, batch)


class Extra(Algorithm):
    """A very small loss, plus whatever `extra` returns."""

    def extra(self, batch):
        return 0

    def setup(self, policy):
        self.calls = 0
        self.register_buffer("average", torch.zeros(()))

    def loss(self, policy, batch):
        return batch.now.value.mean() + self.extra(batch), {}


def build(kind=PPO, both=VECTORS, policy_keys=None, **settings):
    torch.manual_seed(0)
    policy = ActorCritic(both, PolicyConfig(**policy_keys or {"network_kwargs": {"hidden": [8]}}))
    algorithm = kind(kind._keys(**settings))
    algorithm.setup(policy)
    return Objective(policy, algorithm)


def random_batch(objective, steps=1, segments=SEGMENTS):
    def sample(space):
        if isinstance(space, spaces.Dict):
            return {key: sample(part) for key, part in space.items()}
        space.seed(int(torch.randint(1000, ())))
        return torch.from_numpy(np.array([[space.sample() for _ in range(segments)] for _ in range(steps)]))

    numbers = {name: torch.randn(steps, segments) for name in ("value", "next_value", "reward", "advantage", "returns")}
    flags = {name: torch.rand(steps, segments) < 0.2 for name in ("first", "terminated", "truncated")}
    return StepsWithTargets(
        **numbers,
        **flags,
        observation=sample(objective.policy.spaces.observation),
        action=sample(objective.policy.spaces.action),
        action_mask=None,
        log_prob=-torch.rand(steps, segments) - 0.2,
        version=torch.zeros(steps, segments, dtype=torch.int64),
        info={"x": torch.randn(steps, segments)},
        valid=torch.arange(steps)[:, None] <= torch.randint(steps, (segments,)),
        state=torch.randn(segments, objective.policy.state_size),
    )


class Usual:
    """The plain gradient step, which counts its calls."""

    def __init__(self, objective, batch):
        self.objective, self.batch, self.calls = objective, batch, 0

    def __call__(self, index):
        self.calls += 1
        return self.objective.backward(select_segments(self.batch, index))


def pass_trial(compiler, usual):
    for _ in range(1 + TRIAL_STEPS):
        assert not compiler.in_use
        compiler.speed_up(usual.batch, usual)(INDEX)
    assert compiler.in_use


def assert_follows_plain_torch(objective, steps=1):
    """Move the weights, statistics and schedules at random, and compare steps that only the graph computes."""
    compiler = CompiledObjective(objective, wait=True)
    pass_trial(compiler, Usual(objective, random_batch(objective, steps)))
    for position in range(0, 100, 20):
        objective.algorithm._advance_to(position)
        objective.policy.returns.update(torch.randn(9) * (1 + position))
        for parameter in objective.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
        twin, usual = copy.deepcopy(objective), Usual(objective, random_batch(objective, steps))
        index = torch.randperm(SEGMENTS)[: len(INDEX)]
        report, expected = (
            compiler.speed_up(usual.batch, usual)(index),
            twin.backward(select_segments(usual.batch, index)),
        )
        assert usual.calls == 0
        torch.testing.assert_close(report, expected, rtol=1e-4, atol=1e-5)
        ours, theirs = ({name: each.grad for name, each in one.named_parameters()} for one in (objective, twin))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)
    compiler.close()


@pytest.fixture(autouse=True)
def leaving_no_file(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "simmaster")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    yield
    assert not list(Path(tempfile.gettempdir()).glob("simmaster-*"))


@pytest.fixture
def interpreted(monkeypatch):
    """Trace in this process, and let torch run the graph. A test may set `spoil` to change its outputs."""
    graph = SimpleNamespace(spoil=lambda outputs: outputs)

    def start(name, entry):
        graph.module, _, *names = building.trace(*pickle.loads(entry.args[0])[:3])
        result = GraphFile(Path(), *names)
        return SimpleNamespace(result=result, pid=None, wait=lambda seconds=0: True, kill=lambda: None)

    graph.run = torch.no_grad()(lambda inputs: graph.spoil(graph.module(*inputs)))
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setattr(os, "setpriority", lambda *_: None)
    monkeypatch.setattr(compiled, "Process", start)
    monkeypatch.setattr(building, "_check_python", lambda *_: None)  # It is slow, and has tests of its own.
    monkeypatch.setattr(torch._C._aoti, "AOTIModelContainerRunnerCpu", lambda *_: graph)
    return graph


@pytest.fixture
def in_use(interpreted):
    """A compiler whose graph has passed its trial, and the usual step."""
    objective = build(Extra)
    compiler, usual = CompiledObjective(objective, wait=True), Usual(objective, random_batch(objective))
    pass_trial(compiler, usual)
    usual.calls = 0
    return compiler, usual


def test_the_graph_follows_weights_statistics_and_schedules_and_leaves_unused_parameters_alone(interpreted):
    objective = build(Auxiliary, aux_coef=[[0, 1.0], [100, 0.0]], clip=[[0, 0.3], [100, 0.01]])
    assert_follows_plain_torch(objective)
    assert objective.algorithm.unused.weight.grad is None


def test_other_shapes_and_changed_constants_take_the_usual_step(in_use, caplog):
    compiler, usual = in_use
    compiler.speed_up(usual.batch, usual)(INDEX[1:])
    assert usual.calls == 1
    masked = dataclasses.replace(usual.batch, action_mask=torch.ones(1, SEGMENTS, 2, dtype=torch.bool))
    assert compiler.speed_up(masked, usual) is usual
    assert compiler.speed_up(random_batch(usual.objective, segments=SEGMENTS + 1), usual) is usual
    assert compiler.in_use
    usual.objective.algorithm.calls += 1
    assert compiler.speed_up(usual.batch, usual) is usual
    assert not compiler.in_use
    assert "algorithm.calls changes during the run" in caplog.messages[-1]


def test_a_rare_mismatch_is_forgiven_and_a_lasting_one_ends_the_graphs_use(in_use, interpreted, caplog):
    compiler, usual = in_use
    backward, expected = (
        compiler.speed_up(usual.batch, usual),
        usual.objective.forward(select_segments(usual.batch, INDEX)),
    )
    interpreted.spoil = lambda outputs: [outputs[0] * torch.nan, outputs[1] + 1, *outputs[2:]]
    assert backward(INDEX).loss == expected.loss
    interpreted.spoil = lambda outputs: outputs
    for _ in range(TRIAL_STEPS + 1):
        backward(INDEX)
    assert (usual.calls, compiler.in_use) == (1 + TRIAL_STEPS, True)
    interpreted.spoil = lambda outputs: [*outputs[:-1], 1.02 * outputs[-1]]
    for _ in range(STEPS_BETWEEN_CHECKS + 1):
        backward(INDEX)
    assert not compiler.in_use
    assert "differ from plain torch's" in caplog.messages[-1]


def test_without_waiting_only_a_long_run_compiles_and_a_slower_graph_is_dropped(interpreted, monkeypatch, caplog):
    objective, clock = build(Extra), SimpleNamespace(now=0.0)
    monkeypatch.setattr(compiled, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    compiler, usual = CompiledObjective(objective, wait=False), Usual(objective, random_batch(objective))

    def taking(seconds, result):
        clock.now += seconds
        return result

    def step():
        compiler.speed_up(usual.batch, lambda index: taking(compiled.SECONDS_BEFORE_COMPILING / 2, usual(index)))(INDEX)

    interpreted.spoil = partial(taking, compiled.SECONDS_BEFORE_COMPILING)
    step()
    assert not hasattr(interpreted, "module")
    for _ in range(1 + TRIAL_STEPS):
        step()
    assert not compiler.in_use
    assert [(each.levelname, "no faster" in each.message) for each in caplog.records] == [("INFO", True)]


CHANGES = {
    "algorithm.clip": lambda patch, it: setattr(it.algorithm, "clip", 0.21),
    "algorithm.factor": lambda patch, it: setattr(it.algorithm, "factor", 2.0),
    "Auxiliary.factor": lambda patch, it: patch.setattr(Auxiliary, "factor", 2.0),
    ".WEIGHT": lambda patch, it: patch.setitem(globals(), "WEIGHT", 2.0),
    "tuning.weight": lambda patch, it: patch.setattr(tuning, "weight", 2.0),
    "options.weights.1": lambda patch, it: it.algorithm.options.weights.append(2.0),
    "options.scale": lambda patch, it: it.algorithm.options.scale.mul_(2),
    "options.squash": lambda patch, it: setattr(it.algorithm.options, "squash", torch.relu),
    "algorithm.head.training": lambda patch, it: it.algorithm.head.eval(),
    "algorithm.head.bias": lambda patch, it: it.algorithm.head.bias.requires_grad_(False),
    "algorithm.head.weight": lambda patch, it: it.algorithm.head.weight.register_hook(torch.neg),
    "value_head._forward_hooks": lambda patch, it: it.policy.value_head.register_forward_hook(print),
    "global hooks": lambda patch, it: patch.setitem(nn.modules.module._global_forward_hooks, 0, print),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_in_anything_that_tracing_froze_is_found(path, monkeypatch):
    objective = build(Child)
    inputs = [*objective.parameters(), *objective.buffers()]
    before = constants_of(objective, inputs)
    CHANGES[path](monkeypatch, objective)
    assert difference(before, constants_of(objective, inputs)).endswith(path)


def count(self, batch):
    self.calls += 1
    return 0


IMPURE = [
    (count, "changes Python objects"),
    (lambda self, batch: print("hello") or 0, r"cannot trace it \(.*test_compiled.py, line"),
    (lambda self, batch: self.average.data.mul_(0.9), "changes a parameter, a buffer"),
    (lambda self, batch: torch.from_numpy(np.tanh(batch.reward.numpy())).sum(), "uses Tensor.numpy"),
    (lambda self, batch: torch.randn(()), "random numbers"),
    (lambda self, batch: random.uniform(0, 1), "random numbers"),
    (lambda self, batch: batch.now.value[batch.reward > 0].sum(), "depends on the data"),
]


@pytest.mark.parametrize(("extra", "reason"), IMPURE)
def test_a_loss_that_does_more_than_compute_is_refused_and_has_no_effect(extra, reason, capsys):
    objective = build(Extra)
    objective.algorithm.extra = partial(extra, objective.algorithm)
    with pytest.raises(NotCompilable, match=reason):
        building.trace(objective, random_batch(objective), INDEX)
    assert (objective.algorithm.calls, capsys.readouterr().out) == (0, "")


def kill_the_compiler():
    for child in psutil.Process().children():
        if "bootstrap" in " ".join(child.cmdline()):
            child.send_signal(signal.SIGKILL)
    return True


@pytest.mark.parametrize("reason", ["no C++ compiler", "cannot pickle", "killed by signal 9", "No such file"])
def test_a_failure_leaves_the_usual_step_and_one_warning(reason, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-program" if reason == "no C++ compiler" else "true")
    objective = build()
    if reason == "cannot pickle":
        objective.algorithm.lock = threading.Lock()
    if reason == "No such file":
        monkeypatch.setattr(tempfile, "tempdir", "missing")
    compiler, usual = CompiledObjective(objective, True, kill_the_compiler), Usual(objective, random_batch(objective))
    assert compiler.speed_up(usual.batch, usual)(INDEX).loss == usual(INDEX).loss
    assert compiler.speed_up(usual.batch, usual) is usual
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert reason in warning
    assert "\n" not in warning


@pytest.mark.parametrize("wait", [True, False])
def test_a_run_that_stops_ends_the_compilation(wait, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setattr(compiled, "SECONDS_BEFORE_COMPILING", 0.0)
    objective = build()
    compiler, usual = CompiledObjective(objective, wait, lambda: False), Usual(objective, random_batch(objective))
    compiler.speed_up(usual.batch, usual)(INDEX)
    if not wait:
        assert max(child.nice() for child in psutil.Process().children()) >= 10
        compiler.close()
    assert not psutil.Process().children()
    assert "goes on without" not in caplog.text


def test_code_is_never_cached_where_others_can_write(tmp_path):
    traced = building.Trace(torch.fx.symbolic_trace(nn.Identity()), [], [], [])
    assert building._place_in_cache(traced).parent == tmp_path / "cache/simmaster/graphs"
    (tmp_path / "cache").chmod(0o777)
    assert building._place_in_cache(traced) is None


def normed(space):
    return nn.Sequential(nn.Linear(3, 16), nn.LayerNorm(16), nn.ReLU())


class Spread(PPO):
    """Its loss has an operation that the library leaves to torch."""

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        return loss - 0.01 * torch.linalg.svdvals(batch.features[0]).sum(), metrics


SCRIPT = """
import simmaster
WEIGHT = 2.0
class Weighted(simmaster.PPO):
    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        return WEIGHT * loss, metrics
"""


def from_a_script():
    exec(SCRIPT, script := {"__name__": "__main__"})
    return build(script["Weighted"])


MIXED = Spaces(
    spaces.Dict(picture=spaces.Box(0, 255, (20, 20, 2), np.uint8), side=spaces.Discrete(3), arm=VECTORS.observation),
    spaces.Dict(push=spaces.Box(-1, 1, (2,)), pick=spaces.MultiDiscrete([2, 3])),
)
REAL = {
    "schedules": (partial(build, Auxiliary, aux_coef=[[0, 1.0], [100, 0.0]], clip=[[0, 0.3], [100, 0.01]]), 1),
    "layer norm": (partial(build, BA3C, policy_keys={"network": normed}), 1),
    "impala": (partial(build, Impala), 8),
    "dicts": (partial(build, both=MIXED), 1),
    "gru": (partial(build, policy_keys={"recurrent": "gru", "recurrent_size": 8}), 3),
    "script": (from_a_script, 1),
    "fallback": (partial(build, Spread), 1),
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", REAL)
def test_a_real_compilation_follows_plain_torch_and_prints_nothing(case, capfd):
    make, steps = REAL[case]
    assert_follows_plain_torch(make(), steps)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_second_run_takes_the_graph_from_the_cache_unless_a_constant_differs(monkeypatch, caplog):
    assert_follows_plain_torch(build(Auxiliary))
    monkeypatch.setenv("CXX", "false")
    assert_follows_plain_torch(build(Auxiliary))
    objective = build(Auxiliary)
    objective.algorithm.options.scale += 1
    usual = Usual(objective, random_batch(objective))
    CompiledObjective(objective, wait=True).speed_up(usual.batch, usual)(INDEX)
    assert "goes on without" in caplog.messages[-1]
