import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
from support import alive, wait_for

from simmaster import ConfigError
from simmaster.errors import FatalError
from simmaster.launch.process import Process, stop_all
from simmaster.launch.reaper import reaped_pipes, start_reaper


def outcome(entry):
    process = Process("child", entry)
    try:
        wait_for(process.wait)
        return process.result, process.failure, process.is_fatal
    finally:
        stop_all([process])


def test_a_child_is_fresh_and_has_one_blas_thread_and_its_parents_simmaster_and_arguments(tmp_path, monkeypatch):
    def look():
        return "pytest" in sys.modules, os.environ["OMP_NUM_THREADS"], sys.modules["simmaster"].__file__, sys.argv

    Path("simmaster").mkdir()
    Path("simmaster/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert outcome(look) == ((False, "1", sys.modules["simmaster"].__file__, sys.argv), None, False)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: {}[0], "test_process.py"),
        (lambda: os._exit(7), "exited with code 7"),
        (os.abort, "signal 6"),
    ],
)
def test_a_failure_is_named(entry, cause):
    _, failure, is_fatal = outcome(entry)
    assert (cause in failure, is_fatal) == (True, False)


def test_a_failure_that_no_restart_could_mend_is_known_as_such():
    def fail():
        raise FatalError("it has no policy.")

    assert outcome(fail) == (None, "it has no policy.", True)


def test_a_child_that_is_stopped_while_it_words_a_failure_ends_quietly(capfd):
    class UntimelyError(FatalError):
        def __str__(self):
            signal.raise_signal(signal.SIGTERM)

    def fail():
        raise UntimelyError

    assert outcome(fail)[1] == "it exited with code 143"
    assert capfd.readouterr().err == ""


def test_what_cannot_be_sent_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match="cannot be sent"):
        Process("child", lambda: lock)


def test_a_child_that_ignores_the_request_to_end_is_killed_with_its_children():
    def stubborn():
        import signal

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("pid").write_text(f"{subprocess.Popen(['sleep', '3600']).pid}\n")
        time.sleep(3600)

    process = Process("child", stubborn)
    wait_for(lambda: Path("pid").exists() and Path("pid").read_text().endswith("\n"))
    family = psutil.Process().children(recursive=True)
    assert int(Path("pid").read_text()) in [member.pid for member in family]
    assert "in stubborn" in process.stack()
    stop_all([process])
    wait_for(lambda: not alive(family), 5)


def test_a_killed_process_leaves_no_folder_of_sockets():
    def die():
        with reaped_pipes() as pipes:
            Path(file := pipes.c2s.removeprefix("ipc://")).touch()
            Path("file").write_text(file)
            os.kill(os.getpid(), 9)

    assert "signal 9" in outcome(die)[1]
    wait_for(lambda: not Path(Path("file").read_text()).parent.exists(), 5)


def test_a_reaper_outlives_a_ctrl_c_that_comes_as_it_starts():
    for _ in range(200):
        with start_reaper("exit 7") as reaper:
            reaper.send_signal(signal.SIGINT)
        assert reaper.returncode == 7
