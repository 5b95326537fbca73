"""Timing real environments. The bounds hold however busy the machine is."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from games import game
from toys import Faulty, FewLegal, Toy

from simmaster import train
from simmaster.config.loading import load_config
from simmaster.envs import timing
from simmaster.envs.from_config import open_experiment
from simmaster.launch.usage import Usage
from simmaster.simulators.probing import probe_environment

SERVER = """
import sys, time
for request in sys.stdin:
    end = time.process_time() + 0.02
    while time.process_time() < end: pass
    print()
"""


def timing_of(env):
    with open_experiment(load_config({"env.id": env})) as (config, experiment):
        return probe_environment(config, experiment)[2]


def test_work_in_a_child_process_is_computing_and_the_actions_are_legal():
    class Client(FewLegal):
        def __init__(self):
            super().__init__("info")
            pipe = subprocess.PIPE
            self.server = subprocess.Popen([sys.executable, "-uSc", SERVER], stdin=pipe, stdout=pipe, bufsize=0)

        def pay(self, action):
            self.server.stdin.write(b"\n")
            self.server.stdout.readline()
            return super().pay(action)

    assert timing_of(Client).step.computing > 0.015


def test_a_slow_first_step_is_not_taken_for_the_usual_one():
    class Lazy(Toy):
        loading_seconds = 1.2

        def pay(self, action):
            time.sleep(self.loading_seconds)
            self.loading_seconds = 0
            return super().pay(action)

    assert timing_of(Lazy).step.seconds < 0.1


def test_a_game_with_several_agents_is_timed():
    assert timing_of(game("Duel")).step.computing > 0


def test_a_step_that_hangs_is_interrupted_and_the_environment_is_closed(monkeypatch):
    monkeypatch.setattr("simmaster.simulators.probing.FIRST_STEP_SECONDS", 1)

    class Closing(Faulty):
        def __init__(self):
            super().__init__("hang", 1)
            timing.FIRST_STEP_SECONDS = 1  # In the probe's process.

        def close(self):
            Path("closed").touch()

    step = timing_of(Closing).step
    assert (step.is_cut_short, step.waiting > step.computing, Path("closed").exists()) == (True, True, True)


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_failure_only_leaves_the_environment_untimed(fault):
    assert timing_of(lambda: Faulty(fault, 2)) is None


@pytest.mark.parametrize(
    ("used", "waiting"),
    [
        (Usage(wall_seconds=8, own_seconds=1, descendants_seconds=2, queued_seconds=1, sleeps=4), 4),
        (Usage(wall_seconds=8, own_seconds=2, descendants_seconds=0, queued_seconds=6, sleeps=4), 0),  # A busy machine.
        (Usage(wall_seconds=8, own_seconds=16, descendants_seconds=0, queued_seconds=9, sleeps=4), 0),  # Many threads.
        (Usage(wall_seconds=8, own_seconds=2, descendants_seconds=0, queued_seconds=0, sleeps=0), 0),  # A paused VM.
    ],
)
def test_waiting_is_the_time_in_which_no_core_was_wanted(used, waiting):
    assert used.waiting_seconds == waiting


def test_a_run_gives_a_waiting_environment_a_process_each_says_so_and_saves_no_timing(capsys):
    class Waiting(Toy):
        def __init__(self, context):
            super().__init__(seconds=0.2 if context.mode == "probe" else 0)

        def pay(self, action):
            time.sleep(self.seconds)
            return 1.0

    settings = {"env.count": 2, "algorithm.epochs": 1, "run.steps": 200}
    run_dir = train({"env.id": Waiting}, settings, progress=True)["run_dir"]
    assert "Simulating in 2 simulator processes, one for each environment: a step waits" in capsys.readouterr().out
    saved = Path(run_dir, "config.yaml").read_text()
    assert ("processes: auto" in saved, "groups: auto" in saved) == (True, True)
