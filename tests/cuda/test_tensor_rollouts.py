"""A tensor environment's rollout never leaves the GPU."""

import threading

import pytest
import stand_in as device
import torch
from support import lines
from tensor_fakes import PPO, SAC, IsaacLab, ManiSkillVectorEnv, RslRl, config_for

from simmaster import ConfigError, evaluate, train
from simmaster.tensor_envs.trot import Trot

ROLLOUTS = {"ppo": (PPO | {"algorithm.epochs": 1}, 5), "sac": (SAC | {"algorithm.updates_per_step": 1 / 32}, 5)}
ROLLOUTS["gru, with lag"] = (ROLLOUTS["ppo"][0] | {"policy.recurrent": "gru", "algorithm.max_lag": 1}, 5)


@pytest.mark.parametrize(
    ("source", "algorithm"), [(Trot, "ppo"), (ManiSkillVectorEnv, "sac"), (RslRl, "gru, with lag"), (IsaacLab, "ppo")]
)
def test_a_rollout_makes_no_transfer_to_the_host_and_no_wait(stand_in, monkeypatch, source, algorithm):
    events, wait, makes_wait = [], stand_in.wait, device.makes_the_host_wait

    def note(event):
        if threading.current_thread() is threading.main_thread():
            events.append(event)

    def watch_operator(operator, given):
        is_copy = operator.overloadpacket is torch.ops.aten.copy_
        if is_copy and device.is_on_gpu(given["src"]) and not device.is_on_gpu(given["self"]):
            note("t")
        return makes_wait(operator, given)

    class Watched(source):
        def step(self, action):
            note("s")
            return super().step(action)

    monkeypatch.setattr(stand_in, "wait", lambda clock: (note("w"), wait(clock)))
    monkeypatch.setattr(device, "makes_the_host_wait", watch_operator)
    settings, steps = ROLLOUTS[algorithm]
    every = {"algorithm.update_every": 16 * steps} if algorithm == "sac" else {}
    summary = train(config_for(Watched, 3 * 16 * steps, settings | every))
    assert (summary["device"], summary["updates"] > 0) == ("cuda:0", True)
    rollouts = "".join(events).replace("t", " ").replace("w", " ").split()
    assert rollouts == ["s" * steps] * 3


@pytest.mark.parametrize("algorithm", [PPO, SAC], ids=["ppo", "sac"])
def test_a_run_on_the_gpu_resumes_and_is_evaluated(gpu, algorithm):
    brief = {"algorithm.updates_per_step": 1 / 32, "algorithm.update_every": 80} if algorithm is SAC else {}
    for steps in (80, 160):
        summary = train(config_for(IsaacLab, steps, algorithm | brief | {"eval.episodes": 4}))
    assert (summary["device"], summary["steps"], len(lines("out", "eval"))) == ("cuda:0", 160, 2)
    assert evaluate("out", {"env.id": IsaacLab}, episodes=4)["return_mean"] == summary["eval_return_mean"] == 2


def test_the_policy_must_be_on_the_environments_device(gpu):
    with pytest.raises(ConfigError, match=r"run.device is cuda, but the environment's tensors are on cpu"):
        train(config_for(lambda: IsaacLab(4), 80) | {"run.device": "cuda"})


def test_an_environment_may_draw_and_synchronise_while_a_lagging_learner_captures(graphs, monkeypatch):
    class Synchronising(IsaacLab):
        def step(self, action):
            torch.rand(1, device="cuda")
            torch.cuda.synchronize()
            return super().step(action)

    monkeypatch.setattr("simmaster.policy.cuda.recording.PLAIN_CALLS", 1)
    summary = train(config_for(Synchronising, 8 * 80, PPO | {"algorithm.epochs": 1, "algorithm.max_lag": 1}))
    assert (summary["compute_path"], len(graphs.alive)) == ("CUDA graph", 0)
    assert graphs.replays > 8 * 4  # Most of the 40 steps were chosen by one too.
