"""Environments as people write them: each trains, or is refused by name before training."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from support import command, group_of, lines, onnx_runner, run_toy, step
from toys import Toy, module_paying, toy

from simmaster import PPO, ConfigError, evaluate
from simmaster.spaces.leaves import ROOT
from simmaster.tools.check import check

OUT = {"run.dir": "out"}


class Masked(Toy):
    """As sb3-contrib has it. One of its eight actions is legal."""

    action_space = spaces.Discrete(8)

    def action_masks(self):
        return np.arange(8) == self.t

    def pay(self, action):
        return float(action == self.t - 1)


def masked_vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([Masked] * num_envs)


@pytest.mark.parametrize("name", ["Masked", "masked_vector"])
def test_the_masks_of_an_action_masks_method_are_applied(name):
    wrappers = ["gymnasium.wrappers:RecordEpisodeStatistics"] if name == "Masked" else []
    run_toy(f"{__file__}:{name}", 100, {**OUT, "env.wrappers": wrappers})
    assert {line["return"] for line in lines("out", "episodes")} == set(evaluate("out")["returns"]) == {3}
    if name == "Masked":
        inputs = {"observation": np.zeros((1, 1), np.float32), "action_mask": np.arange(8)[None] == 5}
        assert onnx_runner("out")(inputs)["action"] == 5


def test_masks_that_are_for_other_actions_are_left_alone():
    narrowed = gymnasium.wrappers.TransformAction(Masked(), lambda action: action, spaces.Discrete(2))
    for env in (narrowed, Toy(planner=Masked(), action_space=Masked.action_space)):
        with group_of(lambda env=env: env) as group:
            assert not group.reset().rows.action_mask.size


@pytest.mark.parametrize("last", [None, np.float32([np.nan])])
def test_a_terminal_observation_may_be_anything_but_a_truncated_one_may_not(last):
    class Ending(Toy):
        def observe(self):
            return last if self.t == self.length else super().observe()

    assert run_toy(Ending, 100)["return_mean"] == 3
    assert check({"env.id": Ending, "simulators.processes": 0}, {})["environment"]["return_mean"] == 3
    with pytest.raises(ConfigError, match="observation"):
        check({"env": {"id": Ending, "kwargs.time_limit": True}, "simulators.processes": 0}, {})


def test_copies_whose_bounds_differ_train_and_get_actions_within_their_own():
    result = run_toy(toy("Sized"), 100, {**OUT, "simulators.processes": 2, "env.count": 6})
    assert (result["return_mean"], result["restarts"], evaluate("out")["return_mean"]) == (3, 0, 3)


@pytest.mark.slow
def test_a_folder_named_simulators_is_not_hidden_by_our_package():
    Path("simulators").mkdir()
    Path("simulators/wage.py").write_text("WAGE = 4\n")
    Path("simulators/mine.py").write_text(module_paying("WAGE", "from simulators.wage import WAGE"))
    result = command("train", "env.id=simulators.mine:make", "run.steps=20", "env.count=2", "simulators.processes=1")
    assert "return 4" in result.stdout, result.stderr


@pytest.mark.parametrize("sticky", [0, 0.25])
def test_breakout_idles_before_it_fires_and_holds_fire_against_sticky_actions(sticky):
    with group_of("ALE/Breakout-v5", range(12), env={"atari": {"sticky_actions": sticky, "size": 42}}) as group:
        group.reset()
        frames = np.stack([step(group).rows.observation[ROOT][..., -1] for _ in range(6)], 1)
    balls = frames[:, :, 20:36] > frames[:, :, 20:36].min(1, keepdims=True)  # Between the bricks and the paddle.
    assert balls[:, 1:].any((2, 3)).all()
    columns = balls.any(2).argmax(2)
    serves = {(path[1] < 21, path[-1] > path[1]) for path in columns}  # From which half, and which way.
    assert len(serves) == 4


def test_an_image_with_bounds_for_each_channel_trains():
    class Depth(Toy):
        observation_space = spaces.Box(0, np.broadcast_to(np.float32([255, 255, 255, 10]), (480, 640, 4)))

        def observe(self):
            return np.zeros((480, 640, 4), np.float32)

    def pooled(space):
        import torch

        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())

    settings = {"env.count": 1, "algorithm.segment_steps": 2, "algorithm.epochs": 1, "policy.network": pooled}
    assert run_toy(Depth, 3, settings)["return_mean"] == 3


def test_groups_are_made_small_enough_for_a_message_or_are_refused(monkeypatch):
    class Wide(Toy):
        observation_space = spaces.Box(0, 255, (50_000,), np.uint8)

        def observe(self):
            return np.zeros(50_000, np.uint8)

    config = {"env": {"id": Wide, "count": 12_000}, "simulators.processes": 0, "algorithm.segment_steps": 1}
    config |= {"policy.network_kwargs.hidden": [1], "algorithm.epochs": 1}
    monkeypatch.setattr("simmaster.tools.trial._SECONDS", 0.05)
    assert check(config, {})["simulators"]["groups"] == 6
    with pytest.raises(ConfigError, match=r"256 MiB.*simulators\.groups"):
        check(config, {"simulators.groups": 2})


def test_a_batched_environment_that_is_no_vector_environment_is_named():
    def make(num_envs=1):
        return Toy(observation_space=spaces.Box(0, 9, (num_envs,)))

    with pytest.raises(ConfigError, match=r"takes num_envs, but .* not a gymnasium\.vector\.VectorEnv"):
        check({"env.id": make, "simulators.processes": 0}, {})


@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_check_takes_a_gradient_step_with_the_real_infos(recurrent):
    class Costly(PPO):
        column: int = 0

        def loss(self, policy, batch):
            loss, metrics = super().loss(policy, batch)
            return loss + batch.mean(batch.info["cost"][..., self.column]), metrics

    env = {"id": lambda: Toy(info=lambda: {"cost": np.ones(2)}), "info_keys": ["cost"]}
    config = {"env": env, "algorithm.name": Costly, "policy.recurrent": recurrent, "simulators.processes": 0}
    assert check(config, {"algorithm.column": 1})["warnings"] == []
    with pytest.raises(ConfigError, match=r"(?s)a trial update on cpu failed.*IndexError"):
        check(config, {"algorithm.column": 2, "run.device": "cpu"})
