"""Opening a run imports and calls nothing that it names, unless this user made it, names it again, or trusts it."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
from support import checkpoint, command, run_toy
from toys import toy

from simmaster import ConfigError, evaluate, export, load_policy, train
from simmaster.tools.check import check

NETWORK = "import pathlib, torch\npathlib.Path('imported').touch()\nmake = lambda space: torch.nn.Flatten()\n"


@pytest.fixture
def become_someone_else(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another home"))


def forge(run, old, new):
    """Edit the config in a run's folder and in its only checkpoint."""
    tensors, facts = checkpoint(run)
    assert old in facts["config"]
    facts["config"] = facts["config"].replace(old, new)
    with safetensors.safe_open(path := max(Path(run, "checkpoints").glob("step-*")), "pt") as file:
        metadata = {"format": file.metadata()["format"], "run": json.dumps(facts)}
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    safetensors.torch.save_file(tensors, path, metadata)
    Path(run, "config.yaml").write_text(facts["config"])


def resume(run):
    return train(f"{run}/config.yaml", {"run.dir": run, "run.steps": 99})


@pytest.mark.parametrize(
    ("old", "new", "ways"),
    [
        ("id: CartPole-v1\n  kwargs: {}", "id: os:mkdir\n  kwargs: {path: imported}", [evaluate, resume]),
        ("id: CartPole-v1", "id: {trap}:CartPole-v1", [evaluate, resume]),
        ("wrappers: []", "wrappers: ['{trap}:make']", [evaluate, resume]),
        ("eval: null", "eval: {'env.id': '{trap}:make'}", [evaluate, resume]),
        (
            "network: mlp",
            "network: {trap}:make",
            [evaluate, resume, load_policy, lambda run: export(run, "a")],
        ),
        ("class: null", "class: {trap}:make", [evaluate, resume, load_policy]),
        ("distribution: auto", "distribution: {trap}:make", [evaluate, resume, load_policy]),
        ("optimizer: adam", "optimizer: {trap}:make", [resume]),
        ("name: ppo", "name: {trap}:make", [resume, lambda run: check(f"{run}/config.yaml", {})]),
        ("master: null", "master: {class: '{trap}:make'}", [resume]),
        ("callbacks: []", "callbacks: {id: '{trap}:make'}", [resume]),
        ("kwargs: {}\n  wrappers", "kwargs: {render_mode: '${env:HOME}'}\n  wrappers", [evaluate]),
    ],
)
def test_code_that_has_been_written_into_ones_own_run_is_refused(old, new, ways):
    run_toy("CartPole-v1", 20, {"run.dir": "out"})
    (trap := Path("trap.py").absolute()).write_text(NETWORK)
    forge("out", old, new.replace("{trap}", str(trap)))
    for way in ways:
        with pytest.raises(ConfigError, match="--trust"):
            way("out")
    assert not Path("imported").exists()


def test_other_arguments_for_code_that_one_has_run_are_refused():
    run_toy("Toy", 20, {"run.dir": "out"}, length=2)
    forge("out", "length: 2", "length: 4")
    with pytest.raises(ConfigError, match="--trust"):
        evaluate("out")


def test_shipped_networks_and_registered_ids_need_no_trust(become_someone_else):
    run_toy("CartPole-v1", 20, {"run.dir": "out", "run.callbacks": ["operator:is_"]})
    become_someone_else()
    assert (len(evaluate("out")["returns"]), load_policy("out").act([0, 0, 0, 0]) in (0, 1)) == (10, True)


@pytest.mark.slow
def test_someone_elses_run_opens_when_its_code_is_named_again_or_once_it_is_trusted(become_someone_else):
    Path("net.py").write_text(NETWORK)
    run_toy("Toy", 20, {"run.dir": "out", "policy.network": "net.py:make"})
    shutil.copytree("out", "copy")
    assert evaluate("copy")["return_mean"] == 3
    become_someone_else()
    with pytest.raises(ConfigError, match=r"policy\.network: .*--trust"):
        evaluate("out", {"env.id": toy("Toy")})
    assert evaluate("out", {"env.id": toy("Toy"), "policy.network": "net.py:make"})["return_mean"] == 3
    assert load_policy("out", network="net.py:make").act([0]) in (0, 1)
    assert command("train", "run.dir=out", "run.steps=99").returncode == 2
    assert command("eval", "out", "--trust").returncode == 0
    assert (evaluate("out", best=True)["return_mean"], resume("out")["steps"] >= 99) == (3, True)


def test_a_policy_that_loads_someone_elses_network_needs_trust(become_someone_else):
    Path("net.py").write_text(NETWORK)
    run_toy("Toy", 20, {"run.dir": "theirs", "policy.network": "net.py:make"})
    become_someone_else()

    class Duel:
        """Two agents with the toy's spaces."""

        def observation_space(self, agent):
            return load_policy("theirs", network="net.py:make").observation_space

        def action_space(self, agent):
            return load_policy("theirs", network="net.py:make").action_space

        def reset(self, seed=None, options=None):
            self.agents = ["a", "b"]
            return dict.fromkeys(self.agents, (0.0,)), {}

        def step(self, actions):
            everyone, self.agents = self.agents, []
            return *(dict.fromkeys(everyone, value) for value in ((0.0,), 1.0, True, False)), {}

    policies = {"a": {"agents": "a"}, "b": {"agents": "b", "train": False, "load": "theirs"}}
    config = {"env": {"id": Duel, "count": 1}, "policies": policies, "run.steps": 8, "simulators.processes": 0}
    with pytest.raises(ConfigError, match="--trust"):
        train(config)
    assert train(config, trust=True)["status"] == "finished"


def test_a_copy_of_ones_own_run_cannot_point_its_code_at_a_file_that_it_brings():
    Path("net.py").write_text("import torch\nmake = lambda space: torch.nn.Flatten()\n")
    run_toy("CartPole-v1", 20, {"run.dir": "runs/mine", "policy.network": "net.py:make"})
    Path("download/checkpoints").mkdir(parents=True)
    Path("download/net.py").write_text(NETWORK)
    tensors, facts = checkpoint("runs/mine")
    facts["provenance"]["folder"] = str(Path.cwd())
    safetensors.torch.save_file(
        tensors, "download/checkpoints/best.safetensors", {"format": "2", "run": json.dumps(facts)}
    )
    with pytest.raises(ConfigError, match="--trust"):
        load_policy("download")
