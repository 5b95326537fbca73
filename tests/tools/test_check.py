import json
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from support import command
from toys import Doubles, Faulty, FewLegal, Mixed, Toy, toy

from simmaster import ConfigError
from simmaster.cli.findings import describe_findings
from simmaster.config.loading import load_config, shipped_configs
from simmaster.tools.check import check


def findings(env, **overrides):
    return check({"env.id": env, "simulators.processes": 0}, overrides)


def test_json_has_the_resolved_config_and_nothing_is_written():
    result = command("check", "--config", "cartpole.yaml", "run.seed=4", "--json")
    found = json.loads(result.stdout)
    config = load_config(found["config"])
    assert (config.run.seed, config.policy.network, config.algorithm.batch_size) == (4, "mlp", 1024)
    assert found["network"]["parameters"] == 2 * (4 * 64 + 64 + 64 * 64 + 64) + 65 * 3
    assert found["environment"]["repeatable"] is found["environment"]["seeds_matter"] is True
    assert (result.returncode, found["warnings"], list(Path().iterdir())) == (0, [], [])


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_passes(name, monkeypatch):
    if "lunarlander" in name and sys.version_info >= (3, 14):
        pytest.importorskip("Box2D")
    monkeypatch.setattr("simmaster.tools.trial._SECONDS", 0.05)
    assert describe_findings(check(name, {"simulators.processes": 0})).endswith("Ready to train.")


class Unseeded(Toy):
    def observe(self):
        return np.float32([random.SystemRandom().random()])


class SeededOnce(SyncVectorEnv):
    def __init__(self, num_envs):
        super().__init__([lambda: gymnasium.make("CartPole-v1")] * num_envs)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=42, options=options)


@pytest.mark.parametrize(
    ("env", "warning"),
    [
        (lambda: Doubles("float32"), "declared as float32[1], but comes as float64[1]"),
        (lambda: Toy(observation_space=spaces.Box(0, 2, (1,))), "observation[0] was 3, outside its bounds of 0 to 2"),
        (SeededOnce, "the vector environment ignores the seed of its reset"),
        (Unseeded, "the same seed and actions gave different results"),
        (lambda: Toy(pay=lambda action: random.random()), "it draws from `random` or `np.random`"),
        (lambda: Toy(pay=lambda action: np.random.rand()), "it draws from `random` or `np.random`"),  # noqa: NPY002
        (lambda: Toy(length=None), "no episode ended in 2,000 steps"),
        (lambda: Toy(pay=lambda action: 0), "every reward was 0 in 2,000 steps"),
    ],
)
def test_a_doubt_is_a_warning(env, warning):
    [found] = findings(env)["warnings"]
    assert warning in found


def test_a_check_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    check("cartpole-impala.yaml", {"run.compile": True})
    assert not (tmp_path / "cache").exists()


def test_random_play_keeps_to_the_masks_and_the_spaces():
    assert findings(lambda: FewLegal("info"))["environment"]["action_masks"] == "info"
    text = describe_findings(findings(Mixed))
    assert "eye uint8[16, 16, 1] (channels_last)" in " ".join(text.split())
    assert "conv 1→32 6×6/3" in text


def test_memory_follows_the_observations_and_too_much_is_refused():
    found = findings(toy("Pictures"), **{"env.kwargs.shape": [100, 100, 3], "algorithm.batch_size": 4096})
    assert 4.9e8 < found["memory_bytes"]["steps"] < 5.3e8  # Two batches in the pool and two outside, of 30 kB a row.
    with pytest.raises(ConfigError, match=r"at least 111,9\d\d.\d GiB of RAM"):
        findings(toy("Pictures"), **{"env.kwargs.shape": [100, 100, 3], "algorithm.batch_size": 10**9})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Faulty("nan", 100), r"environment 0 at its step 100: the observation\[0\] is not finite"),
        (lambda: Toy(observation_space=spaces.Box(0, 9, (2,))), r"has shape \(1,\), but its space needs \(2,\)"),
        (lambda: Toy(observation_space=spaces.Dict(a=spaces.Discrete(2))), "needs the entry 'a'"),
        (lambda: Toy(action_space=spaces.Text(2)), "the space of the action is Text"),
    ],
)
def test_what_would_fail_a_run_is_an_error(env, message):
    with pytest.raises(ConfigError, match=message):
        findings(env)


def test_a_missing_simulator_is_named_with_its_install_command():
    Path("mujoco.py").write_text("raise ImportError")  # The command finds this first.
    result = command("check", "--config", "mujoco.yaml")
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert 'pip install "gymnasium[mujoco]"' in result.stderr


def test_a_step_has_the_time_limit_that_it_has_in_a_run():
    with pytest.raises(ConfigError, match=r"(?s)at its step 5.*in misbehave.*simulators\.timeout_seconds"):
        findings(lambda: Faulty("hang", 5), simulators={"processes": 1, "timeout_seconds": 1})


def test_an_environment_that_crashes_is_reported_with_status_2():
    result = command("check", f"env.id={toy('Faulty')}", "env.kwargs={fault: exit, at: 5}")
    assert (result.returncode, result.stdout) == (2, "")
    assert "exited with code 7" in result.stderr
