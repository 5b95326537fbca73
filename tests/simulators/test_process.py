import gc
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import wait_for
from toys import Faulty, Toy, toy

from simmaster import ConfigError, RunError, SimulatorMaster, SimulatorProcess, SimulatorProcessBase, launch_simulators
from simmaster.simulators.process import _extras, adapt


class Zero(SimulatorMaster):
    def _on_state(self, state, ident):
        self.reply(ident, 0)


class Noting(SimulatorProcessBase):
    def _build_player(self):
        return None

    def run(self):
        Path("note").write_text(f"{self.name} {os.getpid()} {'torch' in sys.modules}")
        time.sleep(self.seconds)


def test_it_is_a_fresh_process_that_can_be_joined():
    process = Noting(3)
    process.seconds = 0
    assert (process.idx, process.identity, process.is_alive(), process.pid) == (3, b"simulator-3", False, None)
    process.start()
    process.join(60)
    assert (process.is_alive(), process.exitcode) == (False, 0)
    assert Path("note").read_text() == f"simulator-3 {process.pid} False"


def test_it_runs_until_terminated():
    process = Noting(0)
    process.seconds = 3600
    process.start()
    gc.collect()
    wait_for(Path("note").exists)
    process.join(0.1)
    assert (process.is_alive(), process.exitcode) == (True, None)
    process.terminate()
    process.join()
    assert not process.is_alive()


def test_the_player_must_be_given():
    with pytest.raises(TypeError, match="_build_player"):
        SimulatorProcess(0, "a", "b")


def test_an_infos_numbers_and_flags_are_sent_and_the_rest_stays_behind():
    assert _extras({"success": np.True_, "lives": 3, "level": "cave", 0: 1}) == {"info": {"success": True, "lives": 3}}


def test_a_reward_may_be_an_array_of_one_number():
    class Boxed(Toy):
        def pay(self, action):
            return np.array([2.5])

    player = adapt(Boxed())
    player.start()
    assert player.play(0).reward == 2.5


def test_a_players_exception_is_printed(pipes, capfd):
    process = type("Jamming", (SimulatorProcess,), {"_build_player": lambda self: Faulty("raise", 3)})(0, *pipes)
    with Zero(*pipes):
        process.start()
        process.join(60)
    assert process.exitcode == 1
    assert "simulator-0 failed" in (errors := capfd.readouterr().err)
    assert "the gearbox jammed" in errors


def test_a_launched_simulators_failure_is_logged_at_once_and_raised_at_the_end(pipes, caplog):
    env = {"id": toy("Faulty"), "kwargs": {"fault": "raise", "at": 3}}
    with (
        Zero(*pipes) as master,
        pytest.raises(RunError, match="gearbox"),
        launch_simulators(env, 2, *pipes, on_failure=master.stop),
    ):
        master.join()
    assert "gearbox" in caplog.text


def test_launching_an_unknown_environment_fails_at_once(pipes):
    with pytest.raises(ConfigError, match="CartPole-v1"), launch_simulators("CartPol-v1", 2, *pipes):
        pass
