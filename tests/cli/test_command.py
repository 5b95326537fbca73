import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import alive, checkpoint, lines, summary, wait_for
from toys import toy

TRAIN = [sys.executable, "-m", "simmaster.run"]
SMALL = ["env.id=CartPole-v1", "env.count=4", "run.steps=1000", "run.dir=out"]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@contextmanager
def running(*overrides, **options):
    command = [*TRAIN, *SMALL, f"env.id={toy('Parent')}", "env.kwargs.folder=.", "run.steps=1e9", *overrides]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with psutil.Popen(command, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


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
        (["train"], "The shipped configs are: acrobot.yaml, atari-"),
        (["train", "cartpole.yaml"], "Did you mean --config cartpole.yaml?"),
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


def test_a_crash_gets_status_1_and_the_users_traceback_alone():
    result = run(*TRAIN, *SMALL, f"env.id={toy('Faulty')}", "env.kwargs={fault: raise, at: 50}")
    assert result.returncode == 1
    assert {Path(file).name for file in re.findall(r'File "(.*)"', result.stderr)} == {"toys.py"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_one_message_a_checkpoint_and_no_process(number):
    with running(process_group=0) as process:
        wait_for(lambda: lines("out", "metrics"))
        family = process.children(recursive=True)
        os.killpg(process.pid, number)  # As a terminal does.
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (128 + number, f"simmaster: interrupted by {number.name}\n")
    assert (summary("out")["status"], summary("out")["stop_reason"]) == ("interrupted", number.name)
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0
    wait_for(lambda: not alive(family), 5)


def test_ctrl_c_during_start_up_leaves_nothing():
    with running() as process:
        assert process.stdout.readline().startswith("Starting")
        family = wait_for(lambda: process.children(recursive=True))
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, "simmaster: interrupted by SIGINT\n")
    assert not alive(family)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_exits_even_from_a_hang(number):
    hang = [f"env.id={toy('Faulty')}", "env.kwargs={fault: hang, at: 0}", "simulators.processes=0"]
    with running(*hang) as process:
        process.stdout.readline()
        wait_for(lambda: process.poll() is not None or process.send_signal(number))
    assert process.returncode in (128 + number, -number)  # A third may come once the handlers are gone.


def test_nothing_outlives_a_killed_master():
    with running() as process:
        wait_for(lambda: lines("out", "metrics"))
        family = process.children(recursive=True)
        assert [member.name() for member in family].count("sleep") == 4
        process.kill()
        wait_for(lambda: not alive(family), 5)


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
