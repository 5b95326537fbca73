"""Layers that do more than map an input to an output: dropout, statistics, hooks, computed and shared weights."""

import copy

import numpy as np
import pytest
import torch
from games import game
from gymnasium import spaces
from support import checkpoint, lines, onnx_runner, run_toy, slow
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations
from toys import toy

from simmaster import PPO, ConfigError, evaluate, load_policy, train
from simmaster.config.schema import PolicyConfig
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.tools.check import check

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")  # Torch deprecates one, and is slow to batch both.

LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "batch_norm": lambda: nn.BatchNorm1d(8),
    "frozen_batch_norm": lambda: nn.BatchNorm1d(8).eval(),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
    "parametrized_spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "parametrized_weight_norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "used_twice": lambda: nn.Sequential(layer := nn.Linear(8, 8), nn.Tanh(), layer),
    "tied": lambda: tied(nn.Linear(8, 8), nn.Linear(8, 8)),
    "always_dropout": lambda: AlwaysDropout(),
    "untracked_batch_norm": lambda: nn.BatchNorm1d(8, track_running_stats=False),
}
COMPUTED = [
    "spectral_norm",
    "weight_norm",
    "parametrized_spectral_norm",
    "parametrized_weight_norm",
    "used_twice",
    "tied",
]
NETWORK = f"{__file__}:network"
NO_LEARNING = {"algorithm.lr": 1e-12, "algorithm.max_lag": 0}


class AlwaysDropout(nn.Module):
    def forward(self, rows):
        return nn.functional.dropout(rows)


def tied(first, second):
    second.weight = first.weight
    return nn.Sequential(first, second)


def network(space, layers):
    return nn.Sequential(nn.Linear(spaces.flatdim(space), 8), *(LAYERS[name]() for name in layers), nn.Tanh())


def using(*layers):
    return {"policy.network": NETWORK, "policy.network_kwargs": {"layers": list(layers)}}


def weights_of(run_dir):
    prefix = "default/policy.actor.encoder.module."
    return {name.removeprefix(prefix): tensor for name, tensor in checkpoint(run_dir)[0].items()}


@pytest.mark.parametrize("layer", ["dropout", "batch_norm", "spectral_norm", "parametrized_spectral_norm"])
def test_the_loss_sees_the_policy_that_acted(layer):
    metrics = lines(
        run_toy("Offsets", 640, using(layer) | NO_LEARNING | {"algorithm.clip": 1e-5})["run_dir"], "metrics"
    )
    assert metrics[-1]["updates"] >= 4
    assert {line["clip_fraction"] for line in metrics} == {0}


def test_batch_statistics_follow_the_data_that_acting_sees_unless_the_layer_was_frozen():
    settings = using("dropout", "batch_norm", "frozen_batch_norm") | NO_LEARNING | {"algorithm.minibatch_size": 16}
    weights = weights_of(run_toy("Offsets", 1280, settings)["run_dir"])
    outputs = weights["0.weight"].T + weights["0.bias"]  # For each of the two observations, which are equally likely.
    torch.testing.assert_close(weights["2.running_mean"], outputs.mean(0), atol=0.08, rtol=0)
    torch.testing.assert_close(weights["2.running_var"], outputs.var(0, correction=0), atol=0.002, rtol=0.1)
    assert weights["3.num_batches_tracked"] == 0


def test_batch_statistics_follow_the_data_under_finite_differences():
    config = {"env": {"id": toy("Offsets"), "count": 32}, "run.steps": 8000, "simulators.processes": 0}
    algorithm = {"name": "finite_differences", "lr": 1e-12, "zeta_size": 32}
    weights = weights_of(train(config, using("batch_norm") | {"algorithm": algorithm})["run_dir"])
    outputs = weights["0.weight"].T + weights["0.bias"]
    torch.testing.assert_close(weights["1.running_mean"], outputs.mean(0), atol=0.2, rtol=0)


def test_a_network_with_dropout_and_batch_norm_learns():
    assert run_toy("FarFromZero", 3000, using("batch_norm", "dropout"))["return_mean"] > 0.9


@pytest.mark.parametrize(
    ("layer", "cause"), [("always_dropout", "different outputs"), ("untracked_batch_norm", "track_running_stats")]
)
def test_a_network_that_the_loss_could_not_reproduce_is_refused(layer, cause):
    with pytest.raises(ConfigError, match=cause):
        run_toy("Offsets", 100, using(layer))


def test_spectral_norm_is_right_from_the_first_step_and_a_policy_with_it_can_be_copied():
    settings = PolicyConfig(network=network, network_kwargs={"layers": ["spectral_norm"]})
    policy = ActorCritic(Spaces(spaces.Box(-1, 1, (3,)), spaces.Discrete(2)), settings)
    arguments = {ROOT: torch.ones(1, 3)}, torch.zeros(1, 0)
    value = policy.eval().estimate_value(*arguments)
    assert torch.linalg.matrix_norm(policy.actor.encoder.module[1].weight, 2).item() == pytest.approx(1, abs=0.15)
    twin = copy.deepcopy(policy)
    policy.actor.encoder.module[1].weight_orig.data[0].zero_()
    assert twin.estimate_value(*arguments) == value != policy.estimate_value(*arguments)


METHODS = {
    "ppo": {"algorithm.lr": 0.01, "algorithm.segment_steps": 8},
    "finite_differences": {"algorithm.name": "finite_differences", "algorithm.lr": 0.3, "algorithm.noise_std": 0.3},
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "layers", [pytest.param(COMPUTED, id="all"), *slow(*([name] for name in COMPUTED))], ids="+".join
)
def test_computed_and_shared_weights_train_resume_load_evaluate_and_export(layers, method):
    config = {"env": {"id": toy("Offsets"), "count": 16}, "run.dir": "out", "simulators.processes": 0}
    settings = using(*layers) | METHODS[method]
    assert "dense 8→8" in check(config, settings)["network"]["layers"]["shared"]
    first, before = train(config, settings | {"run.steps": 200}), weights_of("out")
    second, after = train(config, settings | {"run.steps": 1500}), weights_of("out")
    assert second["updates"] > first["updates"] > 0
    trained = [name for name, _ in network(spaces.Discrete(2), layers).named_parameters(remove_duplicate=False)]
    assert [name for name in trained if torch.equal(before[name], after[name])] == []
    assert [load_policy("out").act(seen, greedy=True) for seen in (10, 11)] == [-1, -1]
    assert evaluate("out", greedy=True)["return_mean"] == 1
    assert onnx_runner("out")({"observation": np.array([10, 11])})["action"].tolist() == [-1, -1]


@pytest.mark.parametrize("layer", ["used_twice", "spectral_norm"])
def test_computed_and_shared_weights_resume_and_load_under_self_play(layer):
    entry = {"agents": "*", "self_play": {"pool": 2, "every_steps": 100}}
    settings = using(layer) | {"policies": {"player": entry}, "run.dir": "out", "algorithm.segment_steps": 4}
    first, second = (run_toy(game("Duel"), steps, settings) for steps in (250, 500))
    assert second["updates"] > first["updates"] > 0
    tensors, _ = checkpoint("out")
    assert len({name.split(".")[1] for name in tensors if name.startswith("player/pool.")}) == 2
    for name, array in load_policy("out").get_weights().items():
        np.testing.assert_array_equal(array, tensors[f"player/policy.{name}"])


@pytest.fixture
def pong():
    """A policy for Pong's frames, its first convolution, and frames with enough repeats for the fast path."""
    torch.manual_seed(0)
    both = Spaces(spaces.Box(0, 255, (42, 42, 4), np.uint8), spaces.Discrete(6))
    policy, frames = ActorCritic(both, PolicyConfig()), np.full((64, 42, 42, 4), 87, np.uint8)
    frames[np.arange(64), np.arange(64) % 42, 20] = 236
    return policy, policy.actor.encoder.cnns[0][1], ({ROOT: frames}, np.zeros((64, 0), np.float32))


def registrar(layer, kind, is_global):
    return getattr(every_module, f"register_module_{kind}") if is_global else getattr(layer, f"register_{kind}")


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_acting_calls_a_hook_on_a_convolution(pong, kind, is_global):
    (policy, convolution, rows), called = pong, []
    expected = Predictor(policy, None).value(*rows)
    with registrar(convolution, kind, is_global)(lambda layer, *_: called.append(repr(layer))):
        np.testing.assert_allclose(Predictor(policy, None).value(*rows), expected, atol=1e-5)
    assert called.count(repr(convolution)) == 1


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:For backward hooks to be called")
@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_learning_calls_a_hook_on_a_convolution_and_finds_the_same_gradient(pong, kind, is_global, monkeypatch):
    def gradient():
        value = policy.estimate_value({ROOT: torch.from_numpy(frames[ROOT])}, torch.from_numpy(state))
        return torch.autograd.grad(value.mean(), convolution.weight)[0]

    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # Torch would remember it for good.
    (policy, convolution, (frames, state)), called = pong, []
    expected = gradient()
    with registrar(convolution, kind, is_global)(lambda layer, *_: called.append(layer)):
        torch.testing.assert_close(gradient(), expected, atol=1e-4, rtol=1e-3)
    assert called.count(convolution) == 1


def test_the_output_that_a_hook_keeps_is_not_overwritten(pong):
    (policy, convolution, rows), outputs = pong, []
    convolution.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    Predictor(policy, None).value(*rows)
    assert outputs[0].min() < 0


def test_a_hook_that_an_algorithm_adds_is_called_in_acting_and_in_learning():
    class Watching(PPO):
        def setup(self, policy):
            convolution = next(layer for layer in policy.modules() if isinstance(layer, nn.Conv2d))
            convolution.register_forward_hook(lambda *_: modes.add(torch.is_inference_mode_enabled()))

    modes = set()
    run_toy("Pictures", 128, {"algorithm.name": Watching}, shape=(16, 16, 1))
    assert modes == {True, False}
