import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import free_port, lines, on_one_core, slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*command):
    with on_one_core():
        result = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=220)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_the_minimal_master_balances_the_pole():
    returns = [float(line.split()[1]) for line in run(EXAMPLES / "minimal_master.py", "4")]
    assert len(returns) >= 4
    assert min(returns) > 200


@pytest.mark.parametrize("name", slow("actor_critic", "sliding_window", "dqn"))
def test_a_learning_example_clearly_beats_random_play(name):
    assert float(run(EXAMPLES / f"{name}.py", "--target", "60")[-1].split()[-1]) >= 60


@pytest.mark.slow
def test_the_auxiliary_heads_error_falls():
    errors = [float(line.split()[1]) for line in run(EXAMPLES / "auxiliary_loss.py")]
    assert errors[-1] < errors[0] / 3


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "outcome"), [([], "opened"), (["--without"], "still shut")])
def test_the_lock_is_learned_only_with_the_curriculum(flags, outcome):
    assert run(EXAMPLES / "curriculum.py", *flags)[-1] == f"The whole lock is {outcome}"


@pytest.mark.slow
def test_the_attention_policy_finds_the_treasures():
    assert float(run(EXAMPLES / "attention_policy.py")[-1].split()[-1]) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "share"), [([], "0.90"), (["--without"], "0.00")])
def test_the_corridors_end_is_found_only_with_rnd(flags, share):
    assert run(EXAMPLES / "rnd.py", *flags)[-1].endswith(share)


@pytest.mark.slow
def test_two_policies_learn_through_the_service(serve):
    rounds = run(EXAMPLES / "service_pettingzoo.py", "--address", serve("--serial").address, "--rounds", "12")
    returns = [float(line.split()[3].rstrip(",")) for line in rounds]
    assert statistics.fmean(returns[-3:]) > -32  # Random play gets about -39, and this about -21.


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics_and_the_config_offline(tmp_path):
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CONFIG", "CACHE", "DATA")}
    subprocess.run([sys.executable, EXAMPLES / "wandb_logging.py"], env=os.environ | folders, check=True, timeout=220)
    [record] = Path("wandb").glob("offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"policy_loss", b"CartPole-v1", b"weights_sha256"))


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
        overrides = [f"simulators.listen=tcp://127.0.0.1:{port}", "run.dir=out", "run.stop_at_return=-5.5"]
        run("-m", "simmaster", "train", "--config", EXAMPLES / "outside.yaml", *overrides)
    returns = [line["return"] for line in lines("out", "episodes")]
    assert statistics.fmean(returns[:30]) < -10 < -6 < statistics.fmean(returns[-100:])
