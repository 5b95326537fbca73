"""The stand-in GPU catches faults that are planted in a run. The CPU would let each of them pass."""

import numpy as np
import pytest
import torch
from support import run_toy

from simmaster import PPO, ConfigError, RunError
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.cuda.staging import pinned

ON_GPU = {"run.device": "cuda", "algorithm.segment_steps": 4, "algorithm.epochs": 1}


def assert_a_run_fails(stand_in, fault, message=None, settings=None):
    with pytest.raises((RunError, ConfigError), match=message or fault):
        run_toy("Constant", 256, ON_GPU | (settings or {}))
    assert fault in stand_in.faults[0]
    stand_in.faults.clear()


class AddsAHostTensor(PPO):
    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        return loss + batch.mean(batch.now.value * torch.ones(batch.valid.shape)), metrics


class CallsNumpy(PPO):
    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        return loss, metrics | {"reward": batch.reward.numpy().mean()}


@pytest.mark.parametrize("algorithm", [AddsAHostTensor, CallsNumpy])
def test_it_catches_a_misplaced_tensor(stand_in, algorithm):
    assert_a_run_fails(stand_in, "a misplaced tensor", settings={"algorithm.name": algorithm})


def test_it_catches_a_wait_during_a_capture_and_the_run_does_not_go_on(stand_in, monkeypatch):
    step = ActorCritic.step

    def step_and_look(self, *arguments):
        result = step(self, *arguments)
        assert result.value.isfinite().all()
        return result

    monkeypatch.setattr(ActorCritic, "step", step_and_look)
    assert_a_run_fails(stand_in, "a wait during a capture", "CUDA graph failed: .* a wait during")


def test_it_catches_a_race_between_the_learners_stream_and_the_predictors(stand_in, monkeypatch):
    monkeypatch.setattr("simmaster.learn.handle.wait_for_stream", lambda device: None)
    assert_a_run_fails(stand_in, "a race", settings={"algorithm.max_lag": 0})


def test_it_catches_a_race_between_the_host_and_a_copy_in_either_direction(stand_in):
    on_host = pinned(np.arange(12))
    on_device = on_host.to("cuda", non_blocking=True)
    with pytest.raises(RuntimeError, match="a race"):
        on_host.zero_()
    with pytest.raises(RuntimeError, match="a race"):
        on_device.to("cpu", non_blocking=True).numpy()
    stand_in.faults.clear()
