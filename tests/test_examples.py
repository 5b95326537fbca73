import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import free_port, lines

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*command):
    result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=220)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_the_minimal_master_balances_the_pole():
    returns = [float(line.split()[1]) for line in run(EXAMPLES / "minimal_master.py", "4")]
    assert len(returns) >= 4
    assert min(returns) > 200


@pytest.mark.parametrize("name", ["actor_critic", "sliding_window", "dqn"])
def test_a_learning_example_clearly_beats_random_play(name):
    assert float(run(EXAMPLES / f"{name}.py", "--target", "60")[-1].split()[-1]) >= 60


@pytest.mark.parametrize("language", ["python", "c"])
def test_an_outside_simulators_task_is_learned(language):
    command, port = [sys.executable, EXAMPLES / "plain_simulator.py"], free_port()
    if language == "c":
        build = ["cc", "-O2", "-Wall", "-Werror", EXAMPLES / "simulator.c", "-lzmq", "-lm", "-o", "simulator"]
        if subprocess.run(["sh", "-c", "echo '#include <zmq.h>' | cc -E - >/dev/null"]).returncode:
            pytest.skip("needs a C compiler and libzmq's headers")
        subprocess.run(build, check=True)
        command = ["./simulator"]
    with ExitStack() as simulators:
        for _ in range(8):
            simulator = simulators.enter_context(subprocess.Popen([*command, str(port)]))
            simulators.callback(simulator.kill)
        overrides = [f"simulators.listen=tcp://127.0.0.1:{port}", "run.dir=out"]
        run("-m", "simmaster", "train", "--config", EXAMPLES / "outside.yaml", *overrides)
    returns = [line["return"] for line in lines("out", "episodes")]
    assert statistics.fmean(returns[:30]) < -10 < -6 < statistics.fmean(returns[-100:])
