"""Memory stays flat, and a run that could not fit is refused."""

import gc
import os
import time
import tracemalloc
from pathlib import Path

import lz4.frame
import numpy as np
import psutil
import pytest
import zmq
from support import free_port, lines, run_toy, until, wait_for

from simmaster import ConfigError, SimulatorMaster, TrainingMaster, dumps, train
from simmaster.launch import limits
from simmaster.launch.allocator import freed_memory_kept
from simmaster.learn.learner import Learner
from simmaster.training import episode_stats


@pytest.mark.faults
@pytest.mark.usefixtures("frequent_reports")
@pytest.mark.slow
def test_instant_frames_and_a_slow_learner_keep_memory_flat_and_the_lag_bounded(monkeypatch):
    sizes, update = [], Learner.update

    def slow(*given):
        # The master's resident size would show only the allocator's high-water mark.
        theirs = sum(child.memory_info().rss for child in psutil.Process().children())
        sizes.append(tracemalloc.get_traced_memory()[0] + theirs)
        tracemalloc.start()
        time.sleep(1)
        return update(*given)

    monkeypatch.setattr(Learner, "update", slow)
    settings = {"simulators.processes": 1, "policy.network": "quick_cnn", "algorithm.epochs": 1}
    try:
        metrics = lines(run_toy("Pictures", 8 * 128, settings, shape=[84, 84, 4])["run_dir"], "metrics")
    finally:
        tracemalloc.stop()
    assert max(sizes) - sizes[0] < 4.5 * 128 * 84 * 84 * 4  # In batches. Unchecked, six more would wait.
    assert max(line["steps"] - line["learned_steps"] for line in metrics) <= 3 * 128
    assert max(line["policy_lag"] for line in metrics) <= 2


@pytest.mark.slow
@pytest.mark.faults
@pytest.mark.usefixtures("frequent_reports")
def test_clients_that_vanish_and_an_episode_that_never_ends_keep_memory_flat(context):
    address, masters, sizes = f"tcp://127.0.0.1:{free_port()}", [], []
    push = context.socket(zmq.PUSH)
    push.connect(address)

    class Counting(TrainingMaster):
        lost = 0

        def __init__(self, *given):
            super().__init__(*given)
            masters.append(self)

        def _connection_removed(self, connection, reason):
            super()._connection_removed(connection, reason)
            self.lost += connection.name.startswith(b"ghost")

    def haunt():
        if masters[0].lost == 1000 * len(sizes):
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.start()
            for number in range(1000 * (len(sizes) < 4)):
                push.send(dumps([b"ghost-%d-%d" % (len(sizes), number), "request", np.zeros(1), None, False]))
        return len(sizes) == 4

    simulators = {"processes": 1, "listen": address, "timeout_seconds": 0.5, "max_restarts": 99}
    settings = {"env.count": 2, "simulators": simulators, "master.class": Counting, "algorithm.epochs": 1}
    try:
        assert run_toy("Slow", 1e9, settings, until(haunt), length=None, seconds=0.003)["episodes"] == 0
    finally:
        tracemalloc.stop()
    assert sizes[3] - max(sizes[1:3]) < 200_000


def test_acting_waits_for_a_caller_who_does_not_log_the_episodes(monkeypatch):
    monkeypatch.setattr(episode_stats, "_MOST_UNLOGGED", 300)
    ended = []

    class Counting(TrainingMaster):
        def _on_episode(self, record):
            ended.append(record)

    def dawdle(run, metrics):
        if not Path("dawdled").exists():
            Path("dawdled").touch()
            logged = len(lines(run.dir, "episodes"))
            wait_for(lambda: len(ended) >= min(2000, logged + 300))
            time.sleep(0.3)
            assert len(ended) <= logged + 300 + 8

    result = run_toy("Toy", 2000, {"simulators.processes": 1, "master.class": Counting}, dawdle, length=1)
    assert len(lines(result["run_dir"], "episodes")) == len(ended) >= 2000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm.segment_steps": 10_000}, r"at least [\d.]+ GiB of RAM, .* for stored steps, but 1.0 GiB is"),
        ({"env.count": 64, "simulators.processes": 64}, "for simulators"),
        ({"policy.network_kwargs.features": 100_000}, "for weights"),
        ({"algorithm": {"segment_steps": 256, "minibatch_size": 4096}, "env.count": 16}, "algorithm.minibatch_size"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_figure(monkeypatch, changes, message):
    for module in ("capacity", "policies"):  # The second refuses huge weights before they are initialised.
        monkeypatch.setattr(f"simmaster.runtime.{module}.free_ram", lambda: 1 << 30)
    with pytest.raises(ConfigError, match=message):
        run_toy("Pictures", 100, changes, shape=[84, 84, 4])
    assert not Path("runs").exists()


@pytest.mark.faults
def test_a_containers_quota_decides_what_auto_means(tmp_path, monkeypatch):
    Path("sys/fs/cgroup").mkdir(parents=True)
    Path("sys/fs/cgroup/cpu.max").write_text("200000 100000\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(limits.usable_cores, "__defaults__", (tmp_path,))
    threads = []

    def look(run, metrics):
        simulators = [child for child in psutil.Process().children() if child.name() != "sh"]
        threads[:] = [child.environ()["OPENBLAS_NUM_THREADS"] for child in simulators]

    train({"env.id": "CartPole-v1", "run.steps": 100}, callbacks=look)
    assert threads == ["1"]


def test_the_memory_that_a_huge_bad_message_took_is_handed_back(context, pipes):
    bomb = lz4.frame.compress(b"\xdd" + (40 << 20).to_bytes(4) + b"\x90" * (40 << 20))
    push = context.socket(zmq.PUSH)
    push.connect(pipes[0])
    with freed_memory_kept():
        master = SimulatorMaster(*pipes)
        master.start()
        try:
            before = psutil.Process().memory_info().rss
            for message in (bomb, bomb, b"\xc1"):
                push.send(message)
            wait_for(lambda: master.dropped_messages == 3)
            assert psutil.Process().memory_info().rss - before < 20 << 20
        finally:
            master.stop()
            master.join()
