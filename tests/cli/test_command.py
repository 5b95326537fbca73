import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import command, running, summary

TRAIN = [sys.executable, "-m", "simmaster.run"]
SMALL = ["env.id=CartPole-v1", "env.count=4", "run.steps=1000", "run.dir=out"]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_the_main_command_trains_on_pong_in_plain_lines():
    result = run(*TRAIN, "--config", "atari.yaml", "env.count=4", "run.steps=600")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Starting 4 × ALE/Pong-v5")
    assert re.search(r"steps \d+ .* left .* return .* value_loss .* lag .* bottleneck \w+", result.stdout)
    assert "\x1b" not in result.stdout
    [folder] = Path("runs").glob("atari-*")
    assert summary(folder)["steps"] >= 600


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["--config", "atari.yaml"], "name a command first"),
        (["train"], "The shipped configs are: acrobot.yaml, adversary.yaml"),
        (["train", "cartpole.yaml"], "Did you mean --config cartpole.yaml?"),
        (["check", "my_env.py:MyEnv"], "Did you mean env.id=my_env.py:MyEnv?"),
        (["train", "env=id:CartPole-v1"], "Put a space after the colon"),
        (["train", "--confg", "atari.yaml"], "Did you mean --config?"),
        (["train", "--config", "atari.yaml", "--run.steps=5"], "without dashes"),
        (["train", "--config", "atary.yaml"], "Did you mean 'atari.yaml'?"),
        (["train", "--config", "atari.yaml", "algorithm.gama=0.9"], "Did you mean 'algorithm.gamma'?"),
        (["train", "--config", "atari.yaml", "env.id=ALE/Pang-v5"], "Did you mean 'ALE/Pong-v5'?"),
        (["train", "env.id=\x1b[2J.py"], r"\x1b[2J.py:MyEnv"),
    ],
)
def test_a_mistake_gets_status_2_and_one_message_before_any_process_starts(arguments, message):
    without_processes = (
        "import subprocess, runpy; del subprocess.Popen.__init__; runpy.run_module('simmaster', {}, '__main__')"
    )
    result = run(sys.executable, "-c", without_processes, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_the_run():
    with running("run.steps=1000") as process:
        process.stdout.close()
        assert (process.wait(120), process.stderr.read()) == (0, "")


def test_a_terminal_gets_the_dashboard_and_its_cursor_back():
    screen, terminal = pty.openpty()
    with running("run.seconds=2", "run.dir=[red]out", stdout=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), os.fdopen(screen, "rb", 0) as reader:
            while chunk := reader.read(4096):
                shown += chunk
        assert process.wait(60) == 0
    text = shown.decode()
    for part in ("left", "steps/s", "▁", "entropy", "lag", "bottleneck", "[red]out", "Finished"):
        assert part in text
    assert text.rindex("\x1b[?25h") > text.rindex("\x1b[?25l")


@pytest.mark.slow
def test_a_users_own_simulators_module_and_script_classes_work():
    Path("simulators.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')")
    assert run(*TRAIN, *SMALL, "env.id=simulators:make").returncode == 0
    Path("unguarded.py").write_text(
        "import gymnasium, simmaster, simulators\n"
        "def make(): return simulators.make()\n"
        "gymnasium.register('Mine-v0', '__main__:make')\n"
        "print(simmaster.train({'env.id': 'Mine-v0', 'run.steps': 100})['status'])"
    )
    assert run(sys.executable, "unguarded.py").stdout == "finished\n"


def test_a_character_that_the_output_cannot_encode_is_replaced(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = command("simulate", "--help")
    assert (result.returncode, "env.count ? twice" in " ".join(result.stdout.split())) == (0, True)
