"""What `run.device` stands for on a machine with a GPU, and what a run leaves of torch's settings."""

import pytest
import torch
from gymnasium import spaces
from support import run_toy
from toys import Toy, toy

from simmaster import ConfigError
from simmaster.config.loading import load_config
from simmaster.config.schema import PolicyConfig
from simmaster.learn.threads import repeatable_on_gpu, torch_for_run
from simmaster.policy.devices import device_for, uses_bf16
from simmaster.spaces.description import Spaces
from simmaster.tools.check import check

VECTORS = Spaces(Toy.observation_space, Toy.action_space)
SMALL = (PolicyConfig(network="mlp"), VECTORS)
CNN = (PolicyConfig(network="quick_cnn"), Spaces(spaces.Box(0, 255, (16, 16, 1), "uint8"), Toy.action_space))
BRIEF = {"algorithm.segment_steps": 4, "algorithm.epochs": 1}


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        pytest.param([SMALL], "cpu", id="a small mlp"),
        pytest.param(
            [SMALL, (PolicyConfig(network="mlp", recurrent="lstm"), VECTORS)],
            "cpu",
            id="two small ones",
        ),
        pytest.param([(PolicyConfig(network="mlp", network_kwargs={"hidden": [256] * 2}), VECTORS)], "cuda", id="wide"),
        pytest.param([(SMALL[0], Spaces(spaces.Box(0, 1, (5000,)), Toy.action_space))], "cuda", id="many inputs"),
        pytest.param([(PolicyConfig(network=torch.nn.Flatten), VECTORS)], "cuda", id="the user's network"),
        pytest.param([SMALL, CNN], "cuda", id="a cnn among them"),
    ],
)
@pytest.mark.parametrize("rank", [None, 1])
def test_auto_keeps_only_small_mlps_on_the_cpu(gpu, policies, expected, rank):
    assert device_for("auto", policies, rank).type == expected


def test_a_small_mlp_goes_to_the_gpu_if_that_or_bf16_is_asked_for(gpu):
    assert device_for("cuda", [SMALL]).type == device_for("auto", [SMALL], bf16=True).type == "cuda"


def test_a_default_run_of_a_small_mlp_launches_no_kernel(stand_in):
    assert (run_toy("Constant", 32, BRIEF)["device"], stand_in.queued.total()) == ("cpu", 0)


def test_a_default_run_of_a_cnn_takes_the_gpu(gpu):
    assert run_toy("Mixed", 32, BRIEF)["device"] == "cuda:0"


def test_check_tries_a_cnn_on_the_gpu_that_the_run_would_take(stand_in):
    assert "on cuda" in str(check({"env.id": toy("Mixed"), "env.count": 2}, BRIEF))
    assert stand_in.queued.total() > 100  # Far more kernels than it takes to try the device.


def test_a_gpu_that_torch_has_no_kernels_for_is_passed_over_or_refused(stand_in, caplog):
    stand_in.has_kernels = False
    assert run_toy("Mixed", 32, BRIEF)["device"] == "cpu"
    assert caplog.text.count("no kernel image") == 1
    assert not uses_bf16(load_config({"env.id": "any", "policy.network": "quick_cnn"}))
    with pytest.raises(ConfigError, match=r"run\.device is cuda, but .* no kernel image"):
        run_toy("Mixed", 32, BRIEF | {"run.device": "cuda"})


def test_the_gpus_generator_is_seeded_and_then_restored(gpu):
    def draw(seed):
        with torch_for_run(seed):
            return torch.rand(4, device="cuda").tolist()

    first = draw(1)
    torch.rand(1, device="cuda")
    before = torch.cuda.get_rng_state()
    assert first == draw(1) != draw(2)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_kernels_are_repeatable_until_the_last_of_two_overlapping_runs_ends():
    first, second = repeatable_on_gpu(), repeatable_on_gpu()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()
    assert not torch.are_deterministic_algorithms_enabled()
