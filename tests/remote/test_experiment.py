"""What a master can and cannot make a remote host load."""

from pathlib import Path

import gymnasium
import pytest
from gymnasium import spaces

from simmaster import ConfigError, dumps, loads
from simmaster.config.loading import load_config
from simmaster.envs.from_config import open_experiment
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.remote.experiment import RemoteExperiment, experiment_for_remote_hosts
from simmaster.spaces.description import Spaces

MAPPING = PolicyMapping({"default": Spaces(spaces.Box(0, 1, (2,)), spaces.Discrete(2))})
SOURCE = "import functools, gymnasium\n\nmake = functools.partial(gymnasium.make, 'CartPole-v1')\n"


def sent(**env):
    with open_experiment(load_config({"env": env})) as (config, _):
        return loads(dumps(experiment_for_remote_hosts(config, MAPPING, 0, {})))


def accept(experiment, *allowed):
    remote = RemoteExperiment.read(experiment)
    with open_experiment(remote.config(allowed)) as (config, _):
        remote.check_origins(config)
    return config


def test_a_registered_id_needs_no_flag_and_keeps_its_settings():
    env = accept(sent(id="ALE/Pong-v5", atari={"size": 42, "life_loss": False})).env
    assert (env.id, env.atari.size, env.atari.life_loss, env.atari.clip_rewards) == ("ALE/Pong-v5", 42, False, True)


@pytest.mark.parametrize(
    "change",
    [
        {"id": "timeit:timeit", "kwargs": {"stmt": "open('ran', 'w')", "number": 1}},
        {"id": "trap:CartPole-v1"},
        {"id": "./trap.py:make"},
        {"id": "mine.py:gymnasium.make"},
        {"wrappers": ["trap:make"]},
        {"wrappers": [{"id": "trap.py"}]},
    ],
)
def test_no_other_code_is_loaded_even_beside_code_that_is_allowed(change, monkeypatch):
    Path("trap.py").write_text("open('ran', 'w')")
    Path("mine.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(".")
    experiment = sent(id="CartPole-v1")
    experiment["env"] |= change
    with pytest.raises(ConfigError, match="add --allow"):
        accept(experiment, "mine.py:make")
    assert not Path("ran").exists()


def test_other_sections_of_a_config_are_not_read():
    trap = {"algorithm": {"name": "trap:Algorithm"}, "network": "trap:make"}
    policy = {"agents": [], "train": True, "self_play": None, **trap}
    config = accept(sent(id="CartPole-v1") | trap | {"policies": {"p": policy}})
    assert "trap" not in repr(config)


def test_a_workers_network_needs_the_flag_too_and_no_weights_are_loaded():
    workers = {"policy": {"load": "weights"}, "algorithm": {"name": "finite_differences"}}
    config = accept(sent(id="CartPole-v1") | {"workers": workers})
    assert (config.algorithm.name, config.policy.load) == ("finite_differences", None)
    with pytest.raises(ConfigError, match="add --allow trap:make"):
        accept(sent(id="CartPole-v1") | {"workers": workers | {"policy": {"network": "trap:make"}}})


@pytest.mark.parametrize(
    "algorithm",
    [
        {"name": "trap:Algorithm"},
        {"name": "./trap.py:Algorithm"},
        {"name": ["trap:Algorithm"]},
        {},
        {"name": "finite_differences", "simulator_reference": "trap:Algorithm"},
    ],
)
def test_a_master_cannot_make_a_host_import_an_algorithm_even_one_that_is_allowed(algorithm, monkeypatch):
    Path("trap.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(ConfigError, match="the master's experiment is not valid"):
        accept(sent(id="CartPole-v1") | {"workers": {"policy": {}, "algorithm": algorithm}}, "trap:Algorithm")
    assert not Path("ran").exists()


def test_an_allowed_file_is_this_machines_own_and_must_be_the_same():
    for folder, text in {"there": SOURCE, "here": SOURCE.replace("\n", "\r\n"), "stale": SOURCE + "x = 1"}.items():
        Path(folder).mkdir()
        Path(folder, "remote_env.py").write_bytes(text.encode())
    experiment = sent(id="there/remote_env.py:make")
    assert "there" not in repr(experiment)
    assert accept(experiment, "here/remote_env.py:make").env.id == f"{Path.cwd()}/here/remote_env.py:make"
    with pytest.raises(ConfigError, match=r"the module of remote_env\.py:make is a file .* but a file"):
        accept(experiment, "stale/remote_env.py:make")
    with pytest.raises(ConfigError, match="differ only in their folders"):
        accept(experiment, "stale/remote_env.py:make", "here/remote_env.py:make")


def test_another_version_registration_or_space_is_named_with_both_values(monkeypatch):
    experiment, other = (
        sent(id="CartPole-v1"),
        PolicyMapping({"default": Spaces(spaces.Discrete(5), spaces.Discrete(2))}),
    )
    RemoteExperiment.read(experiment).check_spaces(MAPPING)
    with pytest.raises(ConfigError, match=r"Discrete\(5\).* but .*Box"):
        RemoteExperiment.read(experiment).check_spaces(other)
    monkeypatch.setattr(gymnasium, "__version__", "0.1")
    with pytest.raises(ConfigError, match=r"gymnasium 0\.1 on the remote host, but from gymnasium 1"):
        accept(experiment)
    monkeypatch.setattr(gymnasium.registry["CartPole-v1"], "max_episode_steps", 77)
    with pytest.raises(ConfigError, match=r"registration of CartPole-v1 .* 77.* but .* 500"):
        accept(experiment)


def test_a_master_says_why_it_has_nothing_to_send():
    assert "as a Python object" in sent(id=lambda: None)
    assert "a tuple" in sent(id="CartPole-v1", kwargs={"render_mode": [{(1, 2): 3}]})
    assert "more than plain data" in sent(id="CartPole-v1", kwargs={"render_mode": object()})
