"""What a run reports is true: its mean, its status, its record and its best checkpoint."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from support import checkpoint, lines, run_toy, summary
from toys import Faulty, Toy

from simmaster import RunError, compare, evaluate, train

OUT = {"run.dir": "out"}
APART = {**OUT, "env.count": 2, "simulators.processes": 1}


class Lottery(Toy):
    """A fifth of its episodes succeed, after two steps. The others fail after 30."""

    def observe(self):
        if self.t == 0:
            self.length = 2 if self.np_random.random() < 0.2 else 30
        return super().observe()

    def pay(self, action):
        return float(self.t == self.length == 2)


@pytest.mark.parametrize("algorithm", ["ppo", "finite_differences"])
def test_episodes_that_end_early_neither_stop_a_run_nor_raise_its_mean(algorithm):
    settings = {"env": {"id": Lottery, "count": 1024}, "run": {"steps": 70_000, "stop_at_return": 0.95, "dir": "out"}}
    quick = (
        {"algorithm.epochs": 1, "algorithm.segment_steps": 4} if algorithm == "ppo" else {"algorithm.batch_size": 400}
    )
    result = train(settings, {"simulators.processes": 0, "algorithm.name": algorithm, **quick})
    means = [line["return_mean"] for line in lines("out", "metrics") if line["episodes"] > 1024]
    assert (result["stop_reason"], len(means) > 0) == ("steps", True)
    assert all(0.05 < mean < 0.4 for mean in (*means, checkpoint("out", "best.safetensors")[1]["best_return_mean"]))


@pytest.mark.faults
def test_a_run_whose_time_is_up_before_its_first_step_has_failed():
    with pytest.raises(RunError, match=r"(?s)no step was completed.*gearbox"):
        run_toy(Faulty, 1e9, {**APART, "run.seconds": 0.3}, fault="raise", at=1)
    assert summary("out")["status"] == "failed"


@pytest.mark.faults
@pytest.mark.parametrize(("steps", "message"), [(5000, "failed again, after 3 restarts"), (300, "before any episode")])
def test_a_failure_that_no_episode_gets_past_fails_the_run(monkeypatch, steps, message):
    class Doomed(Faulty):
        length = 200

    monkeypatch.setattr("simmaster.launch.restarts._FIRST_PAUSE_SECONDS", 0.01)
    with pytest.raises(RunError, match=f"(?s){message}.*gearbox"):
        run_toy(Doomed, steps, APART, fault="raise", at=100)


@pytest.mark.faults
def test_a_vector_environment_that_breaks_the_contract_fails_the_run_at_once():
    class Forgetful(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    def make(num_envs):
        copies = [lambda: Toy(length=50, time_limit=True)] * num_envs
        return Forgetful(gymnasium.vector.SyncVectorEnv(copies, autoreset_mode=AutoresetMode.SAME_STEP))

    with pytest.raises(RunError, match="final_obs"):
        run_toy(make, 400, APART)
    assert summary("out")["restarts"] == 0


@pytest.mark.faults
def test_a_simulator_that_has_worked_waits_out_an_outage(monkeypatch):
    class Licensed(Toy):
        """The server goes away at the first life's step 40, and refuses the next five tries."""

        def __init__(self, context):
            super().__init__()
            if context.index == 0 and Path("away").exists() and (tries := len(Path("away").read_text())) < 5:
                Path("away").write_text("x" * (tries + 1))
                os._exit(3)

        def pay(self, action):
            if self.total == 40 and not Path("away").exists():
                Path("away").touch()
                raise OSError("no licence")
            return 1.0

    monkeypatch.setattr("simmaster.launch.restarts._FIRST_PAUSE_SECONDS", 0.01)
    result = run_toy(Licensed, 200, APART)
    assert (result["stop_reason"], result["restarts"]) == ("steps", 6)


def test_a_finished_run_that_is_given_again_is_left_untouched_and_its_caller_is_told(caplog):
    first = run_toy("Toy", 100, OUT)
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert run_toy("Toy", 100, {**OUT, "algorithm.lr": 0.123}) == first
    assert {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == before
    assert "nothing is trained, and these changes are not recorded: algorithm.lr from 0.005 to 0.123" in caplog.text


def test_a_resume_that_fails_before_it_trains_does_not_record_its_config():
    class Moody(Toy):
        def pay(self, action):
            return 1 / (not Path("broken").exists())

    run_toy(Moody, 100, OUT)
    Path("broken").touch()
    with pytest.raises(RunError):
        run_toy(Moody, 200, {**OUT, "algorithm.lr": 0.123})
    assert [path.name for path in Path("out").rglob("*.*") if b"lr: 0.123" in path.read_bytes()] == []


def test_runs_of_different_code_are_different_curves_whatever_their_seeds():
    for name, (wage, seed) in {"a": (1, 0), "b": (1, 1), "c": (2, 0)}.items():
        Path("paid.py").write_text(f"from toys import Toy\n\nWAGE = {wage}\n")
        run_toy("paid.py:Toy", 500, {"run.dir": name, "run.seed": seed})
    groups = compare(["a", "b", "c"])["groups"]
    assert [(each["runs"], each["name"].startswith("paid.py=")) for each in groups] == [(2, True), (1, True)]


class Sign(Toy):
    """Pays for naming each of five bits."""

    length = 5

    def observe(self):
        self.bit = int(self.np_random.integers(2))
        return np.float32([self.bit])

    def pay(self, action):
        return float(action == self.bit)


def test_the_best_checkpoint_is_near_a_peak_between_two_checkpoints():

    settings = {**OUT, "algorithm.entropy_coef": [[4000, 0.01], [4001, 100]], "algorithm.gamma": 0}
    result = run_toy(f"{__file__}:Sign", 7000, settings)
    assert max(line["return_mean"] for line in lines("out", "metrics")) > 4.5 > 3 > result["return_mean"]
    assert evaluate("out", best=True, episodes=50)["return_mean"] > 4.3
    assert not list(Path("out/checkpoints").glob(".*"))
