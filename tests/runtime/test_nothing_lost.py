"""A run loses none of the user's files, none of its own progress, and no environment's `close`."""

import errno
import fcntl
import os
import pty
import shutil
import signal
import termios
import time
from pathlib import Path

import pytest
from support import checkpoint, lines, run_toy, running, summary, wait_for
from toys import Toy, module_paying

from simmaster import ConfigError, evaluate

OUT = {"run.dir": "out"}


def test_a_run_deletes_and_overwrites_only_the_files_that_it_wrote():
    run_toy("Toy", 100, OUT)
    folder = Path("out/checkpoints")
    names = ["step-000000000001-good", "step-paper", "step-4096", "step-000000000050"]
    copies = [shutil.copy(max(folder.glob("step-0000*")), folder / f"{name}.safetensors") for name in names]
    (notes := folder / ".notes.partial").write_text("mine")
    for steps in (200, 300, 400, 500):
        last = run_toy("Toy", steps, OUT)
    assert [path for path in (*copies, notes) if not path.exists()] == []
    assert len(ours := set(folder.glob("step-*")) - set(copies)) == 3
    assert max(ours).name == f"step-{last['steps']:012}.safetensors"


def test_a_run_whose_folder_is_renamed_goes_on_writing_to_that_folder(frequent_reports):
    others = []

    def move(run, metrics):
        if not others:
            Path("out").rename("moved")
            others.append(run_toy("Toy", 50, OUT))

    result = run_toy("Toy", 1000, OUT, move)
    assert (summary("out"), checkpoint("out")[1]["steps"]) == (others[0], others[0]["steps"])
    assert (summary("moved"), checkpoint("moved")[1]["steps"]) == (result, result["steps"])
    assert result["run_dir"] == str(Path("moved").absolute())


def test_a_folder_that_cannot_be_locked_is_refused(monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(ConfigError, match="cannot be locked"):
        run_toy("Toy", 50, OUT)


def test_a_resume_from_an_earlier_checkpoint_sets_the_later_lines_aside():
    first = run_toy("Toy", 300, OUT)
    run_toy("Toy", 600, OUT)
    whole = lines("out", "episodes")
    for path in Path("out/checkpoints").iterdir():
        if checkpoint("out", path.name)[1]["steps"] > first["steps"]:
            path.unlink()
    run_toy("Toy", 400, OUT)
    aside = lines("out/set-aside", f"episodes-after-{first['steps']:012}")
    assert lines("out", "episodes")[: first["episodes"]] + aside == whole


@pytest.mark.faults
@pytest.mark.slow
def test_a_paused_terminal_holds_up_neither_checkpoints_nor_sigterm():
    ours, theirs = pty.openpty()
    termios.tcflow(theirs, termios.TCOOFF)  # As Ctrl-S does.
    Path("chatty.py").write_text("def talk(run, metrics):\n    print(metrics)\n")
    arguments = "run.checkpoint_seconds=0.2", "run.callbacks=[chatty.py:talk]"
    with running(*arguments, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        wait_for(lambda: len(list(Path("out/checkpoints").glob("step-*"))) > 2, 40)
        process.terminate()
        assert process.wait(20) == 128 + signal.SIGTERM
    os.close(ours), os.close(theirs)
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"]


@pytest.mark.faults
@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_a_schedulers_signal_saves_the_run(number):
    def send(run, metrics):
        assert signal.getsignal(number) != signal.SIG_DFL, "it would kill this process"
        os.kill(os.getpid(), number)

    with pytest.raises(KeyboardInterrupt):
        run_toy("Toy", 1e9, OUT, send)
    assert (summary("out")["stop_reason"], signal.getsignal(number)) == (number.name, signal.SIG_DFL)
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0


@pytest.mark.faults
@pytest.mark.parametrize(("seconds", "library"), [(0.25, None), (0, "ignores"), (0, "blocks"), (0, "swallows")])
def test_every_environment_is_closed_at_a_normal_end(seconds, library):
    class Tidy(Toy):
        def __init__(self, context):
            super().__init__(name=f"closed-{context.mode}-{context.index}")
            if library == "blocks":
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            elif library is not None:
                signal.signal(signal.SIGTERM, signal.SIG_IGN if library == "ignores" else lambda *_: None)

        def close(self):
            time.sleep(seconds)
            Path(self.name).touch()

    run_toy(Tidy, 50, {"env.count": 16, "simulators.processes": 1})
    assert len(list(Path().glob("closed-train-*"))) == 16


@pytest.mark.parametrize("processes", [0, 1])
def test_paths_keep_their_meaning_when_the_environments_module_changes_folder(processes):
    Path("assets").mkdir()
    Path("assets/wage").write_text("5")
    source = module_paying("int(pathlib.Path('wage').read_text())", "import os, pathlib\nos.chdir('assets')")
    Path(name := f"wandering{processes}.py").write_text(source)
    start = Path.cwd()
    assert run_toy(f"{name}:make", 50, {**OUT, "simulators.processes": processes})["return_mean"] == 5
    assert (Path.cwd(), os.listdir(start / "assets")) == (start, ["wage"])  # noqa: PTH208
    assert (evaluate("out")["return_mean"], Path.cwd()) == (5, start)
