"""What only a real GPU can show: its allocator, its kernels, and the state that a failed capture leaves."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import command, run_toy, summary
from torch import nn
from toys import toy

from simmaster import ConfigError, RunError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

WAITS_DURING_CAPTURE = """
import simmaster
from simmaster.policy.actor_critic import ActorCritic

def step_and_look(self, *arguments, step=ActorCritic.step):
    result = step(self, *arguments)
    assert result.value.isfinite().all()
    return result

ActorCritic.step = step_and_look
simmaster.train("cartpole.yaml", {"run.device": "cuda", "run.steps": 2000, "simulators.processes": 0})
"""


class Unrepeatable(nn.Sequential):
    """CUDA has no deterministic kernel for the gradient of this pooling."""

    def __init__(self, space):
        super().__init__(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten())


def test_a_finished_runs_graphs_hold_no_memory(graphs):
    def pools():
        torch.cuda.empty_cache()
        return {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()} - {(0, 0)}

    before = pools()
    run_toy("Mixed", 512, {"run.device": "cuda"})
    assert graphs.made
    assert pools() <= before


def test_a_failed_capture_ends_the_process_with_its_cause():
    Path("train.py").write_text(WAITS_DURING_CAPTURE)
    ended = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert ended.returncode == 1
    assert "capturing a CUDA graph failed" in ended.stderr


def test_a_deterministic_run_refuses_an_operation_that_cannot_repeat():
    settings = {"run.device": "cuda", "run.deterministic": True, "policy.network": Unrepeatable}
    with pytest.raises((ConfigError, RunError), match="deterministic implementation"):
        run_toy("Pictures", 256, settings, shape=[1, 16, 16])


def test_a_deterministic_nature_cnn_gives_equal_bits_in_two_processes():
    settings = [f"env.id={toy('Pictures')}", "env.kwargs.shape=[84,84,4]", "env.count=16", "run.steps=4096"]
    for folder in ("first", "second"):
        ended = command("train", *settings, "run.device=cuda", "run.deterministic=true", f"run.dir={folder}")
        assert ended.returncode == 0, ended.stderr
    assert summary("first")["weights_sha256"] == summary("second")["weights_sha256"]
