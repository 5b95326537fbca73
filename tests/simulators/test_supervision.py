"""Simulators that fail, in real processes, and what the run does about it."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import checkpoint, lines, run_toy, summary, until
from toys import RandomStart, Toy, Unlucky

from simmaster import RunError, TrainingMaster
from simmaster.errors import SimmasterError
from simmaster.launch.restarts import Restarts
from simmaster.learn.learner import Learner
from simmaster.policy.predictor import Predictor
from simmaster.runtime import engine
from simmaster.spaces.leaves import ROOT

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("frequent_reports")]
TWO = {"env.count": 4, "simulators.processes": 2, "algorithm.epochs": 1, "run.dir": "out"}


def lives(batches):
    """The processes in which each environment was seen. No segment may span two, or skip a step."""
    found = defaultdict(set)
    for batch in list(batches):
        seen = batch.observation[ROOT]
        assert (np.diff(seen, axis=0)[batch.valid[1:]] == [0, 0, 1]).all()
        assert (batch.first == (seen[..., 2] == 0))[batch.valid].all()
        assert not batch.terminated[batch.valid].any()  # A failure is not a death.
        for index, process, _ in seen[0]:
            found[int(index)].add(int(process))
    return found


@pytest.mark.parametrize(
    ("fault", "causes"),
    [
        ("raise", ["environment 0", "failed in step at its step 50", "in misbehave", "ValueError: the gearbox jammed"]),
        ("exit", ["exited with code 7"]),
        ("abort", ["signal 6", "in misbehave"]),
        ("nan", ["environment 0", "at its step 50: the observation[2] is not finite"]),
        ("inf", ["environment 0", "at its step 50: the reward is not finite"]),
    ],
)
def test_a_failure_is_named_and_restarted_and_its_trajectories_are_closed(learned, caplog, fault, causes):
    done = until(lambda: len(lives(learned)[0]) >= 2 and len(lives(learned)[1]))
    result = run_toy(Unlucky, 1e9, TWO, done, fault=fault, at=50)
    [restart] = lines("out", "restarts")
    assert [cause for cause in causes if cause not in restart["cause"]] == []
    assert f"simulator local-0 failed, and is restarted: {restart['cause']}" in caplog.text
    assert (result["status"], result["restarts"], lines("out", "metrics")[-1]["restarts"]) == ("finished", 1, 1)
    assert (len(lives(learned)[0]), len(lives(learned)[1])) == (2, 1)
    assert lines("out", "episodes") == []
    assert all(tensor.isfinite().all() for tensor in checkpoint("out")[0].values())


@pytest.mark.parametrize(
    ("at", "limit", "seconds"),
    [
        (50, "timeout_seconds", 2),
        ("reset", "timeout_seconds", 2),
        pytest.param(0, "startup_seconds", 9, marks=pytest.mark.slow),
    ],
)
def test_a_hang_shows_its_stack_and_is_replaced_while_the_others_go_on(learned, at, limit, seconds):
    done = until(lambda: len(lives(learned)[0]) >= 1 + (at == 50))
    run_toy(Unlucky, 1e9, {**TWO, f"simulators.{limit}": seconds}, done, fault="hang", at=at)
    [restart] = [line for line in lines("out", "restarts") if "in misbehave" in line["cause"]]
    assert (restart["process"], f"simulators.{limit}" in restart["cause"]) == ("simulator local-0", True)
    assert max(batch.observation[ROOT][..., 2].max() for batch in learned) > 60


@pytest.mark.parametrize("reply", ["sent to the dead", "withheld until it is back"])
def test_a_simulator_killed_between_its_state_and_its_action_is_served_again(learned, monkeypatch, reply):
    killed, update = [], Learner.update

    def kill_once(seen):
        if not killed and (ours := seen[(seen[:, 0] == 0) & (seen[:, 2] > 20)]).size:
            killed.append(int(ours[0, 1]))
            os.kill(killed[0], signal.SIGKILL)
            return True
        return False

    class Killer(TrainingMaster):
        joined = threading.Semaphore(0)

        def _connection_admitted(self, connection):
            super()._connection_admitted(connection)
            if killed and connection.name == b"local-0":
                self.joined.release()

        def _shape_rewards(self, batch):
            if reply == "sent to the dead":
                kill_once(batch.observation[ROOT])

    def slow_update(self, segments, *rest):  # With no lag, every client has sent its state and waits.
        if reply != "sent to the dead" and kill_once(segments.observation[ROOT][segments.valid]):
            assert Killer.joined.acquire(timeout=60)
        return update(self, segments, *rest)

    monkeypatch.setattr(Learner, "update", slow_update)
    settings = {**TWO, "master.class": Killer, "algorithm.max_lag": 0}
    run_toy(Unlucky, 1e9, settings, until(lambda: len(lives(learned)[0]) >= 2))
    assert ["signal 9" in line["cause"] for line in lines("out", "restarts")] == [True]
    assert lines("out", "metrics")[-1]["dropped_messages"] == 0


def test_a_restarted_simulator_replays_nothing_and_progress_clears_its_count():
    class Mortal(RandomStart):
        def __init__(self, context):
            super().__init__(use_global=context.index == 0)

        def pay(self, action):
            return os._exit(7) if self.total == 20 else self.value

    settings = {**TWO, "env.count": 2, "simulators": {"processes": 1, "max_restarts": 1}}
    result = run_toy(Mortal, 100, settings)
    returns = [line["return"] for line in lines("out", "episodes")]
    assert (result["stop_reason"], result["restarts"] >= 2) == ("steps", True)
    assert len(set(returns)) == len(returns) == result["steps"]


def test_a_deterministic_run_outlives_a_failure(learned):
    done = until(lambda: len(lives(learned)[0]) >= 2)
    assert run_toy(Unlucky, 1e9, {**TWO, "run.deterministic": True}, done, fault="exit", at=50)["restarts"] == 1


def test_a_restart_that_the_system_refuses_is_tried_again(learned, monkeypatch):
    popen, refusals = subprocess.Popen.__init__, [BlockingIOError(11, "No more processes")]

    def refusing(self, command, **options):
        if command[0] == sys.executable and Path("train-0").exists() and refusals:
            raise refusals.pop()
        popen(self, command, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", refusing)
    done = until(lambda: len(lives(learned)[0]) >= 2)
    run_toy(Unlucky, 1e9, {**TWO, "simulators.processes": 1}, done, fault="exit", at=50)
    causes = [line["cause"] for line in lines("out", "restarts")]
    assert causes == ["it exited with code 7", "it could not be started: No more processes"]


def test_sigterm_does_not_wait_long_for_a_stuck_hook(monkeypatch, caplog):
    released, masters = threading.Event(), []

    class Stuck(TrainingMaster):
        def _on_episode(self, record):
            if not masters:
                masters.append(self)
                os.kill(os.getpid(), signal.SIGTERM)
                released.wait(200)

    monkeypatch.setattr(engine, "_PARTING_SECONDS", 0.5)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_toy("Toy", 1e9, {"master.class": Stuck, "run.dir": "out"})
    finally:
        released.set()
        threading.Thread.join(masters[0])
    assert re.search(r"(?s)the master has been stuck for 0\.5 s.*in _on_episode", caplog.text)
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0


def test_restarts_in_a_row_wait_longer_and_are_counted_for_each_process():
    restarts = Restarts(9)
    assert [restarts.allow("a", "jam", False) for _ in range(9)] == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert restarts.allow("b", "jam", False) == 0
    with pytest.raises(SimmasterError, match=r"a failed again, after 9 restarts in a row .*: rust"):
        restarts.allow("a", "rust", False)
    assert (restarts.allow("a", "jam", True), restarts.total) == (0, 11)


def test_a_large_product_beforehand_does_not_deadlock_simulators_that_use_torch():
    import torch

    class Multiplying(Toy):
        def pay(self, action):
            import torch

            return float((torch.ones(256, 256) @ torch.ones(256, 256))[0, 0]) * torch.get_num_threads()

    assert (torch.ones(1000, 1000) @ torch.ones(1000, 1000))[0, 0] == 1000
    assert run_toy(Multiplying, 50, {**TWO, "simulators.processes": 1})["return_mean"] == 3 * 256


@pytest.mark.parametrize("stuck", [False, True])
@pytest.mark.parametrize(("kind", "method", "who"), [(Predictor, "predict", "master"), (Learner, "update", "learner")])
def test_a_failed_or_stuck_thread_is_named_and_leaves_a_checkpoint(monkeypatch, kind, method, who, stuck):
    real, calls, released = getattr(kind, method), [], threading.Event()

    def jammed(*arguments):
        calls.append(None)
        if len(calls) < 4:
            return real(*arguments)
        released.wait(200 * stuck)
        raise ZeroDivisionError

    monkeypatch.setattr(kind, method, jammed)
    monkeypatch.setattr(engine, "STUCK_SECONDS", 0)
    settings = {**TWO, "simulators": {"processes": 1, "timeout_seconds": 2 if stuck else 60}}
    try:
        with pytest.raises(RunError, match=f"(?s)the {who} {'has been stuck for 2 s' if stuck else 'failed'}.*jammed"):
            run_toy("Toy", 1e9, settings)
    finally:
        released.set()
        for thread in threading.enumerate():
            if isinstance(thread, TrainingMaster) or thread.name == "simmaster-learner":
                threading.Thread.join(thread)  # The master's own would raise its error.
    assert summary("out")["status"] == "failed"
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0


def test_a_simulator_that_ends_once_the_master_is_stopping_is_not_restarted():
    """On Ray, every simulator ends when the master closes its sockets."""

    class Stopping(TrainingMaster):
        def _on_episode(self, record):
            if not self.stopping:
                self.stop()
                for child in psutil.Process().children():
                    if child.name() != "sh":
                        child.kill()
                time.sleep(0.5)  # Several turns of the run's loop, in which nothing must happen.

    result = run_toy("Toy", 10**6, {"master.class": Stopping, "simulators.processes": 1})
    assert (result["stop_reason"], result["restarts"]) == ("stopped", 0)
