"""Each contract is recognised and learned, and its values are right under time limits."""

import sys
from types import ModuleType, SimpleNamespace

import gymnasium
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from support import lines, on_one_core, slow
from tensor_fakes import (
    CONTRACTS,
    PPO,
    SAC,
    STATES,
    IsaacLab,
    ManiSkillVectorEnv,
    Mjlab,
    RslRl,
    built,
    config_for,
    true_values,
)

import simmaster
from simmaster import ConfigError, evaluate, load_policy, train


@pytest.fixture(autouse=True)
def quickly():
    built.clear()
    with on_one_core():
        yield


def values():
    policy = load_policy("out")
    groups = getattr(policy.module.observation_space, "spaces", None)
    return [policy.value({key: [0] if key == "critic" else s for key in groups} if groups else s) for s in STATES]


@pytest.mark.parametrize("name", CONTRACTS)
def test_ppo_has_the_right_values_under_time_limits(name):
    train(config_for(CONTRACTS[name], 6400, PPO | {"algorithm.lr": [[0, 0.02], [6400, 0]]}))
    assert values() == pytest.approx(true_values(CONTRACTS[name].has_last_observation), abs=0.25)


@pytest.mark.parametrize("name", ["RslRl", "NEXT_STEP", *slow(*sorted(CONTRACTS.keys() - {"RslRl", "NEXT_STEP"}))])
def test_sac_has_the_right_values_under_time_limits(name):
    train(config_for(CONTRACTS[name], 2400, SAC))
    assert values() == pytest.approx(true_values(CONTRACTS[name].has_last_observation), abs=0.25)


@pytest.mark.parametrize("settings", [PPO, *slow(SAC)], ids=["ppo", "sac"])
@pytest.mark.parametrize("name", CONTRACTS)
def test_each_contract_is_learned_and_evaluated(name, settings):
    summary = train(config_for(CONTRACTS[name], 3200, settings | {"algorithm.gamma": 0}, aim=True))
    assert {episode["length"] for episode in lines("out", "episodes")} == {2}
    assert summary["episodes"] == pytest.approx(3200 / (3 if name == "NEXT_STEP" else 2), abs=16)
    assert [(each.num_envs, each.is_closed) for each in built] in ([], [(16, True)])
    scores = evaluate("out", {"env.id": CONTRACTS[name]}, episodes=8, greedy=True)
    assert scores["return_mean"] > 1.9  # An action of 0 earns 1.5.


def test_the_steps_that_a_loss_sees_are_those_that_were_taken():
    seen = []

    class Noting(simmaster.PPO):
        needs_next_observation = True

        def targets(self, steps):
            seen.append(steps)
            return super().targets(steps)

    train(config_for(ManiSkillVectorEnv, 160, PPO | {"algorithm.name": Noting, "env.info_keys": ["wage"]}))
    for number, steps in enumerate(seen):
        kind, time = (each := steps.observation.argmax(2)) // 2, each % 2
        assert time[:, 0].tolist() == [(5 * number + step) % 2 for step in range(5)]
        assert torch.equal(steps.first, time == 0)
        assert torch.equal(steps.reward, torch.tensor([0.0, 1, 2, 1])[kind])
        assert torch.equal(steps.info["wage"], steps.reward * time)
        assert torch.equal(steps.terminated, (time == 1) & (kind == 3))
        assert torch.equal(steps.truncated, (time == 1) & (kind != 3))
        assert torch.equal(
            steps.next_observation.argmax(2), torch.where(time == 1, 2 * (kind + (kind == 1)), 2 * kind + 1)
        )
        assert steps.action.abs().max() < 10  # The environment has overwritten the tensor that it was given.
    assert len(seen) == 2
    assert lines("out", "metrics")[-1]["info/success"] == 0.25


def test_only_the_value_sees_the_critics_group_and_the_log_is_kept():
    train(config_for(IsaacLab, 320))
    policy = load_policy("out")
    one, other = ({"policy": STATES[0], "critic": [secret]} for secret in (0, 1))
    assert policy.act(one, greedy=True) == policy.act(other, greedy=True)
    assert policy.value(one) != policy.value(other)
    logged = {key: value for key, value in lines("out", "metrics")[0].items() if key.startswith("env/")}
    assert logged == {"env/Episode/wage": 1, "env/level": 3}


def test_a_finite_horizon_is_a_termination():
    class Finite(IsaacLab):
        cfg = SimpleNamespace(is_finite_horizon=True)

    train(config_for(Finite, 2400))
    assert values() == pytest.approx([0, 0, 1.8, 1, 3.6, 2, 1.8, 1], abs=0.2)


def test_a_gru_remembers_and_masks_apply():
    class Hidden(Mjlab):
        """The second step hides the kind, and action 2, which would pay most, is illegal."""

        single_action_space = spaces.Discrete(3)

        def reset(self, *, seed=None):
            return super().reset()[0]["actor"], {"action_mask": torch.tensor([[1, 1, 0]] * self.num_envs)}

        def step(self, action):
            assert action.max() < 2
            is_hidden = (self.time == 0)[:, None]
            _, reward, *flags, _ = super().step(action[:, None] - 0.5)
            return self.seen * ~is_hidden, reward, *flags, {"action_mask": torch.tensor([[1, 1, 0]] * self.num_envs)}

    settings = {"policy.recurrent": "gru", "policy.recurrent_size": 16, "run.stop_at_return": 1.9}
    assert train(config_for(Hidden, 50_000, PPO | settings, aim=True))["stop_reason"] == "stop_at_return"


def test_isaac_labs_registration_gets_its_config_with_the_copies_and_the_device(monkeypatch):
    def make(cfg, **unused):
        return IsaacLab(cfg.scene.num_envs, cfg.sim.device)

    kwargs = {"env_cfg_entry_point": lambda: SimpleNamespace(scene=SimpleNamespace(), sim=SimpleNamespace())}
    monkeypatch.setitem(gymnasium.registry, "Isaac-Fake-v0", EnvSpec("Isaac-Fake-v0", make, kwargs=kwargs))
    assert train(config_for("Isaac-Fake-v0", 80))["steps"] == 80
    assert [(each.num_envs, each.device) for each in built] == [(16, "cpu")]


def test_mjlabs_registry_is_searched(monkeypatch):
    registry, envs = ModuleType("registry"), ModuleType("envs")
    registry.list_tasks, registry.load_env_cfg = (
        lambda: ["Mjlab-Fake"],
        lambda *_: SimpleNamespace(scene=ModuleType("")),
    )
    envs.ManagerBasedRlEnv = lambda cfg, device, render_mode: Mjlab(cfg.scene.num_envs, device)
    for name, module in {"mjlab.tasks.registry": registry, "mjlab.envs": envs}.items():
        monkeypatch.setitem(sys.modules, name, module)
    assert train(config_for("Mjlab-Fake", 80))["steps"] == 80
    with pytest.raises(ConfigError, match="Did you mean 'Mjlab-Fake'"):
        train(config_for("Mjlab-Fak", 80))


def test_gymnasiums_torch_wrapper_is_recognised():
    def make(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs)

    settings = PPO | {"env.tensor": "auto", "env.wrappers": ["gymnasium.wrappers.vector:NumpyToTorch"]}
    train(config_for(make, 800, settings))
    assert all(episode["return"] == episode["length"] for episode in lines("out", "episodes"))
    assert lines("out", "episodes")[0]["client"].startswith("copy-")


@pytest.mark.parametrize("kind", [IsaacLab, ManiSkillVectorEnv, RslRl, CONTRACTS["NEXT_STEP"]])
def test_a_factory_is_told_to_say_what_it_builds(kind):
    with pytest.raises(ConfigError, match=r"Set env.tensor=true"):
        train(config_for(lambda: kind(4), 80, PPO | {"env.tensor": "auto", "simulators.processes": 0}))


def test_a_factory_may_choose_its_own_number_of_copies(caplog):
    assert train(config_for(lambda: RslRl(4), 20))["steps"] == 20
    assert "env.count becomes 4 in place of 16" in caplog.text
