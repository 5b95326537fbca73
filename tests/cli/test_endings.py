"""The real command under failures, signals and rivals."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from support import alive, checkpoint, command, free_port, lines, run_toy, running, summary, wait_for
from toys import toy

from simmaster import ConfigError, train

pytestmark = pytest.mark.faults
AGAIN = {"env": {"id": toy("Parent"), "kwargs.folder": ".", "count": 4}, "run.dir": "out"}
"""What `running` runs."""


@pytest.mark.slow
def test_a_simulator_that_keeps_failing_gets_status_1_a_checkpoint_and_the_users_traceback_alone():
    with running(
        f"env.id={toy('Faulty')}", "env.kwargs={fault: raise, at: 5}", "simulators={processes: 1, max_restarts: 2}"
    ) as process:
        _, errors = process.communicate(timeout=200)
    assert (process.returncode, errors.count("is restarted"), summary("out")["restarts"]) == (1, 2, 2)
    assert re.match(r"(?s)simulator local-0 failed again, after 2 .*max_restarts.*gearbox", summary("out")["error"])
    assert errors.endswith(f"simmaster: {summary('out')['error']}\n")
    assert {Path(file).name for file in re.findall(r'File "(.*)"', errors)} == {"toys.py"}
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_one_message_a_checkpoint_and_no_process(number):
    with running(process_group=0) as process:
        wait_for(lambda: lines("out", "metrics"))
        family = process.children(recursive=True)
        os.killpg(process.pid, number)  # As a terminal does.
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (128 + number, f"simmaster: interrupted by {number.name}\n")
    assert (summary("out")["status"], summary("out")["stop_reason"]) == ("interrupted", number.name)
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0
    wait_for(lambda: not alive(family), 5)
    assert output.endswith("run.dir=out\n")


@pytest.mark.slow
def test_a_run_folder_alone_is_enough_to_carry_on():
    train({"env.id": "CartPole-v1", "env.count": 2, "simulators.processes": 0, "run.steps": 64, "run.dir": "out"})
    assert command("train", "run.dir=out", "run.steps=200").returncode == 0
    assert (summary("out")["steps"] >= 200, checkpoint("out")[1]["resumes"]) == (True, 1)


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


@pytest.mark.slow
def test_nothing_outlives_a_killed_master_and_the_same_config_carries_on_at_once():
    listen = f"tcp://127.0.0.1:{free_port()}"
    with running("run.checkpoint_seconds=0.2", f"simulators.listen={listen}") as process:
        wait_for(lambda: len(list(Path("out/checkpoints").glob("step-*"))) > 2)
        family = process.children(recursive=True)
        assert [member.name() for member in family].count("sleep") == 4
        process.kill()
        wait_for(lambda: not alive(family), 5)
    steps = checkpoint("out")[1]["steps"]
    result = train(AGAIN, {"run.steps": steps + 200, "simulators.listen": listen})
    assert steps + 200 <= result["steps"] < steps + 204
    assert len(logged := [line["steps"] for line in lines("out", "episodes")]) == result["episodes"]
    assert logged == sorted(logged)


@pytest.mark.slow
def test_a_fork_of_a_killed_master_keeps_neither_its_simulators_nor_its_folder():
    Path("forking.py").write_text(
        "import os, pathlib, time\n"
        "def fork(run, metrics):\n"
        "    if (pid := os.fork()) == 0:\n"
        "        time.sleep(200)\n"
        "        os._exit(0)\n"
        "    pathlib.Path(f'fork-{pid}').touch()\n"
        "    time.sleep(200)\n"
    )
    with running("run.callbacks=[forking.py:fork]") as process:
        [mark] = wait_for(lambda: list(Path().glob("fork-*")))
        fork, family = int(mark.name[5:]), process.children(recursive=True)
        try:
            process.kill()
            wait_for(lambda: [member.pid for member in alive(family)] == [fork], 5)
            assert train(AGAIN, {"run.steps": 50, "simulators.processes": 1})["status"] == "finished"
        finally:
            os.kill(fork, signal.SIGKILL)


@pytest.mark.slow
def test_a_master_killed_while_saving_goes_back_to_the_checkpoint_before(caplog):
    Path("sabotage.py").write_text(
        "import os, pathlib\n"
        "def arm(run, metrics):\n"
        "    run.save()\n"
        "    pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    )
    with running("run.callbacks=[sabotage.py:arm]", "run.checkpoint_seconds=0.3") as process:
        assert process.wait(200) == -signal.SIGKILL
    tensors, facts = checkpoint("out")
    assert train(AGAIN, {"run.steps": facts["steps"] + 1})["updates"] == tensors["default/updates"] + 1 > 1
    assert f"while it was saving a checkpoint, so it resumes from step-{facts['steps']:012}" in caplog.text
    assert list(Path("out").rglob("*.partial")) == []


@pytest.mark.slow
def test_ctrl_z_for_longer_than_the_time_limit_restarts_nobody():
    with running("simulators.timeout_seconds=2", process_group=0) as process:
        wait_for(lambda: lines("out", "metrics"))
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(4)
        size = Path("out/episodes.jsonl").stat().st_size
        os.killpg(process.pid, signal.SIGCONT)
        wait_for(lambda: Path("out/episodes.jsonl").stat().st_size > size + 20_000)
        process.terminate()
        _, errors = process.communicate(timeout=60)
    assert (errors, summary("out")["restarts"]) == ("simmaster: interrupted by SIGTERM\n", 0)


@pytest.mark.slow
def test_a_rival_for_the_folder_or_the_address_is_refused_and_harms_nothing():
    listen = f"tcp://127.0.0.1:{free_port()}"
    with running(f"simulators.listen={listen}") as process:
        wait_for(lambda: lines("out", "metrics"))
        with pytest.raises(ConfigError, match=r"run\.dir is .*out, which another run is using"):
            train(AGAIN)
        with pytest.raises(ConfigError, match=f"{listen}.* in use"):
            train(AGAIN, {"run.dir": "other", "simulators.listen": listen})
        assert run_toy("Toy", 100, {"simulators.processes": 1})["status"] == "finished"
        reports = len(lines("out", "metrics"))
        wait_for(lambda: len(lines("out", "metrics")) > reports)
        process.terminate()
        _, errors = process.communicate(timeout=60)
    assert (errors, Path("other").exists()) == ("simmaster: interrupted by SIGTERM\n", False)
