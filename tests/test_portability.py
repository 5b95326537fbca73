"""What is known to differ on macOS, imitated on Linux by `helpers/like_macos`."""

import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import checkpoint, command, summary
from sweeping import ARGUMENTS, statuses

HELPERS = Path(__file__).parent / "helpers"


@pytest.fixture(autouse=True)
def like_macos(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{HELPERS / 'like_macos'}:{HELPERS}", prepend=os.pathsep)
    monkeypatch.setenv("FULL_SYNCS", str(Path("synced").absolute()))


def printed_by(code):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    arguments = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.check_output(arguments, text=True, preexec_fn=limit_files).split()


def test_a_run_follows_its_renamed_folder_and_flushes_its_checkpoints_to_the_drive():
    printed_by("""
        from pathlib import Path
        from simmaster import train

        def move(run, metrics):
            if run.dir.name == "out":
                Path("out").rename("moved")
                Path("out").mkdir()

        config = {"env.id": "CartPole-v1", "algorithm.name": "dqn", "run.compile": False}
        train(config, {"run.dir": "out", "run.steps": 400}, move)
    """)
    moved = Path("moved").absolute()
    assert (summary(moved)["run_dir"], list(Path("out").iterdir())) == (str(moved), [])
    facts = checkpoint(moved)[1]
    written = {f"{moved}/replay/.{name}.partial" for name in facts["replay"]["default"]}
    written |= {f"{moved}/checkpoints/.step-{facts['steps']:012}.safetensors.partial", f"{moved}/checkpoints"}
    assert written | {f"{moved}/metrics.jsonl"} <= set(Path("synced").read_text().splitlines())


def test_a_sweep_needs_no_affinity_masks():
    result = command("sweep", "--dir", "out", *ARGUMENTS)
    assert (result.returncode, statuses()) == (0, ["finished"]), result.stderr


def test_a_run_that_cannot_be_kept_to_its_cores_is_still_sized_for_them():
    before, inside, after = printed_by("""
        from simmaster.launch.cores import kept_to_cores
        from simmaster.launch.limits import usable_cores

        print(usable_cores())
        with kept_to_cores(1):
            print(usable_cores())
        print(usable_cores())
    """)
    assert (inside, after) == ("1", before)


def test_a_process_whose_whole_group_has_died_can_be_killed():
    assert printed_by("""
        import os, signal, psutil
        from simmaster.launch.process import Process
        from support import alive, wait_for

        process = Process("child", lambda: os.kill(0, signal.SIGKILL))
        wait_for(lambda: not alive(psutil.Process().children()))
        process.kill()
        print(len(psutil.Process().children()))
    """) == ["0"]


def test_starting_a_process_raises_a_low_limit_on_open_files():
    [limit] = printed_by("""
        import resource
        from simmaster.launch.process import Process

        Process("child", int).kill()
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    """)
    assert int(limit) == min(10_240, resource.getrlimit(resource.RLIMIT_NOFILE)[1])


def test_a_living_childs_computing_is_not_taken_for_waiting():
    [seconds] = printed_by("""
        import subprocess, sys
        from simmaster.launch.usage import Usage

        busy = "import time\\nwhile time.process_time() < 0.3: pass\\nprint(flush=True); input()"
        before = Usage.now()
        with subprocess.Popen([sys.executable, "-c", busy], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            print(Usage.now().since(before).descendants_seconds)
            child.communicate(b"\\n")
    """)
    assert float(seconds) > 0.25
