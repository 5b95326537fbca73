import os
import random
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from support import checkpoint, lines, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import toy

from simmaster import ConfigError, train
from simmaster.learn.learner import Learner
from simmaster.rundir import checkpoints
from simmaster.rundir.lock import lock_folder
from simmaster.simulators.launcher import ProcessLauncher

SMALL = {"env": {"id": "CartPole-v1", "count": 4}, "algorithm.epochs": 1, "run": {"steps": 1000, "dir": "out"}}
INLINE = SMALL | {"simulators.processes": 0}


def test_the_run_folder_holds_the_whole_story():
    result = train(SMALL, {"run.steps": 3000, "run.checkpoint_seconds": 0.01, "run.return_window": 7})
    assert result == summary("out")
    assert (result["status"], result["stop_reason"], result["restarts"]) == ("finished", "steps", 0)
    assert 3000 <= result["steps"] < 3004

    metrics, episodes = lines("out", "metrics"), lines("out", "episodes")
    assert metrics[-1]["steps"] == metrics[-1]["learned_steps"] == result["steps"]
    assert {"seconds", "steps_per_second", "policy_lag", "lr", "value_loss", "bottleneck"} < metrics[0].keys()
    assert min(line["steps_per_second"] for line in metrics) > 0
    assert [line["steps"] for line in episodes] == sorted(line["steps"] for line in episodes)

    tensors, facts = checkpoint("out")
    assert (result["return_mean"], len(facts["returns"])) == (statistics.fmean(facts["returns"]), 7)
    assert set(facts["returns"]) <= {line["return"] for line in episodes[-40:]}
    assert (tensors["default/updates"], facts["steps"]) == (result["updates"], result["steps"])
    assert tensors["default/optimizer.policy.heads.0.logits.weight.exp_avg"].any()
    assert facts["log_bytes"] == {name: Path("out", name).stat().st_size for name in facts["log_bytes"]}
    assert checkpoint("out", "best.safetensors")[1]["return_mean"] == facts["best_return_mean"]
    assert len(list(Path("out/checkpoints").iterdir())) <= 4

    events = EventAccumulator("out").Reload().Scalars("entropy")
    assert [(e.step, e.value) for e in events] == [(m["steps"], pytest.approx(m["entropy"])) for m in metrics]


def test_only_the_latest_few_checkpoints_and_the_best_are_kept():
    with lock_folder(".", must_be_new=False) as folder:
        store = checkpoints.Checkpoints(folder)
        for steps, score in enumerate([None, 5.0, 9.0, 1.0, 2.0, 3.0]):
            store.save(checkpoints.Snapshot(steps, {"default": {"policy.w": torch.tensor(steps)}}, {}), score)
    assert [path.stem[-1] for path in sorted(Path("checkpoints").glob("step-*"))] == ["3", "4", "5"]
    assert checkpoint(".", "best.safetensors")[0]["default/policy.w"] == 2


def test_the_saved_config_starts_the_same_experiment_again():
    train(SMALL)
    again = Path(train("out/config.yaml")["run_dir"])
    assert (again / "config.yaml").read_text() == Path("out/config.yaml").read_text()
    assert "batch_size: 128" in (again / "config.yaml").read_text()


def test_a_run_stops_on_time():
    result = train(SMALL, {"run.steps": 1e12, "run.seconds": 1, "algorithm.epochs": 50})
    steps = checkpoint("out")[0]["default/optimizer.policy.value_head.bias.step"]
    assert steps == 50 * result["updates"]  # It stopped between two updates.
    assert result["stop_reason"] == "seconds"
    assert 1 <= result["seconds"] < 30


def test_a_run_stops_at_its_return_only_on_a_full_window():
    result = train(SMALL, {"run.steps": 1e9, "run.stop_at_return": 1, "run.return_window": 50})
    assert (result["stop_reason"], len(checkpoint("out")[1]["returns"])) == ("stop_at_return", 50)
    assert 50 <= result["episodes"] == len(lines("out", "episodes")) < 80  # Some that began later have ended too.
    assert [line["return_mean"] for line in lines("out", "metrics")[-1:]] == [result["return_mean"]]


def test_a_budget_under_one_batch_is_still_learned_from():
    assert train(INLINE, {"run.steps": 10})["updates"] == len(lines("out", "metrics")) == 1


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_a_slow_learner_holds_acting_back(monkeypatch, max_lag):
    update = Learner.update
    monkeypatch.setattr(Learner, "update", lambda *arguments: time.sleep(0.2) or update(*arguments))
    train(SMALL, {"algorithm.max_lag": max_lag, "run.steps": 1500})
    metrics = lines("out", "metrics")
    assert max(line["policy_lag"] for line in metrics) <= max_lag + bool(max_lag)
    assert max(line["steps"] - line["learned_steps"] for line in metrics) <= (max_lag + 2) * 128
    assert statistics.mode(line["bottleneck"] for line in metrics) == "learner"


@pytest.mark.slow
def test_slow_environments_are_the_bottleneck_and_the_time_limit_is_for_each():
    settings = {"env.id": toy("Slow"), "env.count": 24, "simulators.groups": 1, "simulators.timeout_seconds": 1}
    train(SMALL, {**settings, "run.steps": 48})
    assert lines("out", "metrics")[-1]["bottleneck"] == "simulators"


def test_simulators_import_no_torch_and_close_their_environments(tmp_path):
    train(SMALL, {"env.id": toy("Parent"), "env.kwargs.folder": str(tmp_path), "simulators.processes": 2})
    assert [path.name for path in tmp_path.glob("torch-*")] == ["torch-False"]
    assert len(list(tmp_path.glob("closed-*"))) == 4 + 1  # And the probe's.


def test_no_processes_means_the_callers_own_thread():
    seen = set()

    def make():
        note = lambda reward: seen.add((os.getpid(), threading.get_ident())) or reward  # noqa: E731
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), note)

    train(SMALL, {"env.id": make, "simulators.processes": 0})
    assert seen == {(os.getpid(), threading.get_ident())}


def thread_counts():
    """Torch's, on this thread and on a new one."""
    with ThreadPoolExecutor() as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@pytest.mark.faults
def test_runs_on_other_threads_get_folders_of_their_own_and_restore_torchs_threads():
    before = thread_counts()
    settings = {"env.id": lambda: gymnasium.make("CartPole-v1"), "run.dir": None}
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(train, [SMALL] * 2, [settings] * 2))
    assert len({result["run_dir"] for result in results}) == 2
    assert thread_counts() == before


@pytest.mark.parametrize("processes", [0, 1])
def test_a_run_leaves_the_process_as_it_was(processes):
    def state():
        generators = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())  # noqa: NPY002
        threads = thread_counts()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return (
            hash(str(generators)),
            threads,
            handlers,
            threading.active_count(),
            psutil.Process().num_fds(),
            list(sys.path),
        )

    before = state()
    train(SMALL, {"env.id": toy("Toy"), "simulators.processes": processes})
    assert state() == before


@pytest.mark.parametrize(("fault", "cause"), [("raise", "gearbox"), ("exit", "code 7"), ("hang", "in misbehave")])
def test_an_environment_that_cannot_be_built_is_a_config_error(fault, cause):
    settings = {"env.id": toy("Faulty"), "env.kwargs": {"fault": fault, "at": 0}, "simulators.startup_seconds": 5}
    with pytest.raises(ConfigError, match=cause):
        train(SMALL, settings)
    assert not Path("out").exists()


@pytest.mark.parametrize("processes", [0, 1])
def test_a_failure_before_the_first_step_does_not_use_up_the_folder(processes):
    with pytest.raises(ConfigError, match="no licence"):
        train(SMALL, {"env.id": toy("BrokenReset"), "simulators": {"processes": processes, "max_restarts": 0}})
    assert train(INLINE)["status"] == "finished"


@pytest.mark.parametrize("name", ["out", "out/config.yaml", "out/metrics.jsonl"])
def test_nothing_is_ever_overwritten(name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    with pytest.raises(ConfigError, match=r"run\.dir is .*/out,"):
        train(SMALL)
    assert Path(name).read_text() == "mine"


def test_a_network_too_large_to_build_is_refused():
    with pytest.raises(ConfigError, match=r"cannot build the policy|needs at least"):
        train(INLINE, {"policy.network_kwargs.hidden": [1e15]})


def test_a_batch_size_that_adds_lag_gets_a_warning(caplog):
    train(INLINE, {"algorithm.batch_size": 32})
    assert "at once, so the lag will exceed algorithm.max_lag" in caplog.text


def test_a_signal_during_the_clean_up_still_stops_the_caller(monkeypatch):
    close = ProcessLauncher.close
    monkeypatch.setattr(ProcessLauncher, "close", lambda self: signal.raise_signal(signal.SIGTERM) or close(self))
    with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
        train(SMALL)


def test_a_missing_gpu_is_refused():
    with pytest.raises(ConfigError, match=r"run\.device is cuda:99"):
        train(INLINE, {"run.device": "cuda:99"})
