"""Secrets are never written or shown, and `${env:NAME}` is read by the master alone."""

from pathlib import Path

import pytest
from gymnasium import spaces
from support import lines, run_toy
from toys import Toy, toy

from simmaster import ConfigError, RunError, dumps, evaluate, loads, train
from simmaster.config.loading import dump_config, load_config, parse_override
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.remote.experiment import RemoteExperiment, experiment_for_remote_hosts
from simmaster.spaces.description import Spaces
from simmaster.tools.check import check

OUT = {"run.dir": "out"}
GUARDED = toy("Guarded")


def files_with(text):
    return [path.name for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_secret_is_in_no_file_and_no_output_and_may_change(capsys, caplog):
    seen = []
    for steps, token in [(50, "s3cret-one"), (100, "s3cret-two")]:
        config = {"env": {"id": GUARDED, "count": 2, "kwargs": {"api_token": token}, "params": {"password": token}}}
        settings = {**OUT, "run.steps": steps, "simulators.processes": 0}
        assert train(config, settings, lambda run, _: seen.append(run.config), progress=True)["steps"] >= steps
    seen.append(check(config, settings))
    assert (files_with("s3cret"), "s3cret" in f"{capsys.readouterr()}{caplog.text}{seen}") == ([], False)
    with pytest.raises(ConfigError, match=r"env\.kwargs\.api_token was a secret.*\$\{env:NAME\}"):
        evaluate("out")
    assert evaluate("out", {"env.kwargs.api_token": "s3cret", "env.params.password": ""})["return_mean"] == 3


def test_a_secret_that_the_environment_quotes_in_an_exception_is_hidden(caplog):
    with pytest.raises(RunError, match="the token <secret> is wrong"):
        run_toy(GUARDED, 50, {**OUT, "simulators": {"processes": 1, "max_restarts": 1}}, api_token="hunter2")
    assert (len(lines("out", "restarts")), files_with("hunter2"), "hunter2" in caplog.text) == (1, [], False)


def test_a_mistake_beside_a_secret_does_not_show_it():
    Path("my.yaml").write_text("env:\n  kwargs: {password: 'hunter2\n")
    for mistake in (lambda: load_config("my.yaml"), lambda: parse_override("env.kwargs.password='hunter2")):
        with pytest.raises(ConfigError) as error:
            mistake()
        assert "hunter2" not in str(error.value)


def test_a_variable_is_read_when_it_is_used_and_saved_as_written(monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", "s3cret")
    assert run_toy(GUARDED, 50, {**OUT, "simulators.processes": 1}, api_token="${env:SIM_TOKEN}")["return_mean"] == 3
    assert (files_with("s3cret"), "config.yaml" in files_with("${env:SIM_TOKEN}")) == ([], True)
    assert evaluate("out")["return_mean"] == 3
    monkeypatch.delenv("SIM_TOKEN")
    with pytest.raises(ConfigError, match=r"env\.kwargs\.api_token needs the environment variable SIM_TOKEN"):
        evaluate("out")


@pytest.mark.parametrize(
    ("key", "is_secret"),
    [
        *((key, True) for key in ("password", "dbPassword", "client_secret", "API-KEY", "token", "credentials")),
        *((key, False) for key in ("pad_token", "goal_key", "key", "tokens", "secretary", "password_length")),
    ],
)
def test_only_keys_that_are_named_like_secrets_are_hidden(key, is_secret):
    config = load_config({"env": {"id": "A-v0", "wrappers": [{"id": "a:b", "kwargs": {key: ["plain-text"]}}]}})
    assert ("plain-text" not in dump_config(config)) == is_secret


def test_a_remote_host_gets_the_masters_value_and_never_reads_a_variable_of_its_own(monkeypatch):
    def sent(**simulators):
        config = load_config({"env": {"id": "CartPole-v1", "kwargs": {"token": "${env:A}"}}, "simulators": simulators})
        return experiment_for_remote_hosts(
            config, PolicyMapping({"default": Spaces(spaces.Discrete(2), spaces.Discrete(2))}), 0, {}
        )

    monkeypatch.setenv("A", "${env:HOME}")
    terms = RemoteExperiment.read(loads(dumps(sent(listen="tcp://127.0.0.1:0"))))
    assert terms.config([]).env.kwargs == {"token": "${env:HOME}"}
    assert "only with simulators.keys" in sent(listen="tcp://*:0", insecure=True)


def test_a_secret_is_hidden_however_an_error_spells_it(monkeypatch):
    monkeypatch.setenv("DATABASE", "user:hunter22@somewhere")
    with pytest.raises(ConfigError) as error:
        run_toy("CartPole-v1", 50, private_key="BEGIN\nhunter22\\", address="${env:DATABASE}")
    assert ("hunter22" in str(error.value), "${env:DATABASE}" in str(error.value)) == (False, True)


def test_a_variable_among_the_params_is_not_saved_and_is_read_again_on_a_resume(monkeypatch):
    class Told(Toy):
        def reset(self, *, seed=None, options=None):
            self.length = len(options["address"])
            return super().reset(seed=seed)

    for steps, value in [(100, "hunter22"), (300, "hunter2")]:
        monkeypatch.setenv("DATABASE", value)
        run_toy(Told, steps, {**OUT, "env.params": {"address": "${env:DATABASE}"}})
        assert (lines("out", "episodes")[-1]["length"], files_with("hunter2")) == (len(value), [])
