import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from support import checkpoint, lines, summary
from toys import Toy, toy

from simmaster import PPO, ConfigError, RunError, load_policy, train
from simmaster.learn.learner import Learner
from simmaster.policy.actor_critic import ActorCritic

SMALL = {
    "env": {"id": toy("Toy"), "count": 4},
    "algorithm": {"epochs": 1, "segment_steps": 8},
    "run": {"steps": 1000, "dir": "out"},
    "simulators.processes": 0,
}


def test_a_callback_sees_every_report_on_the_callers_thread_and_may_add_to_it():
    seen = []

    def first(run, metrics):
        run.log({"double": np.int64(2) * metrics["steps"], "odd": [float("nan")]})
        metrics.clear()

    def second(run, metrics):
        seen.append((threading.current_thread().name, metrics["double"], run.dir.name, run.config["env"]["count"]))

    with ThreadPoolExecutor(thread_name_prefix="mine") as pool:
        pool.submit(train, SMALL, None, [first, second]).result()
    metrics = lines("out", "metrics")
    assert seen == [("mine_0", 2 * line["steps"], "out", 4) for line in metrics]
    assert [(line["double"], line["odd"]) for line in metrics] == [(2 * line["steps"], [None]) for line in metrics]


def test_a_callback_may_save_and_stop():
    saved = []

    def callback(run, metrics):
        if not saved:
            saved.append(run.save())
        if metrics["updates"] > 20:
            run.stop()

    result = train(SMALL, {"run.steps": 1e9, "run.checkpoint_seconds": 0.01}, callback)
    assert (result["status"], result["stop_reason"]) == ("finished", "callback")
    assert 0 < checkpoint("out", saved[0].name)[1]["steps"] < result["steps"]
    assert load_policy(saved[0]).act([0]) in (0, 1)


def test_the_config_names_functions_and_classes_with_their_arguments():
    Path("hooks.py").write_text(
        "def tag(run, metrics, name='plain'):\n    run.log({name: 1})\n"
        "class Count:\n    def __init__(self, start):\n        self.n = start\n"
        "    def __call__(self, run, metrics):\n        self.n += 1\n        run.log({'n': self.n})\n"
    )
    named = [
        "hooks.py:tag",
        {"id": "hooks:tag", "kwargs": {"name": "b"}},
        {"id": "hooks.py:Count", "kwargs": {"start": 5}},
    ]
    train(SMALL, {"run.callbacks": named})
    metrics = lines("out", "metrics")
    assert (metrics[-1]["plain"], metrics[-1]["b"], metrics[-1]["n"]) == (1, 1, 5 + len(metrics))


def trouble(run, metrics):
    raise KeyError("no such board")


def test_a_callbacks_exception_is_raised_after_a_checkpoint_as_it_is_or_by_name():
    with pytest.raises(KeyError, match="no such board"):
        train(SMALL, callbacks=[trouble])
    assert checkpoint("out")[1]["steps"] == summary("out")["steps"] > 0
    assert lines("out", "metrics")
    with pytest.raises(RunError, match=r"(?s)the callback trouble failed.*test_callbacks\.py.*no such board") as error:
        train(SMALL, {"run.callbacks": [trouble], "run.dir": "again"})
    assert summary("out")["error"] == summary("again")["error"] == str(error.value)


@pytest.mark.parametrize(
    ("callback", "kind", "message"),
    [
        (lambda metrics: None, ConfigError, r"<lambda>\(run, metrics\) cannot be called"),
        ("hooks.py:tag", ConfigError, "is not a function"),
        (lambda run, metrics: run.log({"steps": 1}), ValueError, "cannot replace the run's own metric 'steps'"),
        (lambda run, metrics: run.set_env_params({"w": {(0, 0): 1}}), TypeError, "lists and dicts"),
        (lambda run, metrics: run.set_env_params({"seed": 2**100}), TypeError, "set_env_params takes a dict"),
        (lambda run, metrics: (yield), ConfigError, "would never run"),
        (lambda run, metrics: run.set_env_params({"f": print}), TypeError, "set_env_params takes a dict"),
    ],
)
def test_a_misuse_is_named(callback, kind, message):
    with pytest.raises(kind, match=message):
        train(SMALL, callbacks=[callback])


class Levelled(Toy):
    """Pays its episode's level at each step."""

    def reset(self, *, seed=None, options=None):
        self.level = options.pop("level") + options["bonus"] if options else 0
        return super().reset(seed=seed)

    def pay(self, action):
        return self.level


@pytest.mark.parametrize("make", [Levelled, lambda: SyncVectorEnv([Levelled], autoreset_mode="Disabled")])
def test_params_reach_each_next_episode_add_up_and_are_checkpointed(make):
    def raise_level(run, metrics):
        run.set_env_params({"level": np.int64(1), "bonus": 1} if metrics["return_mean"] < 6 else {"level": 2})
        if metrics["return_mean"] == 9:
            run.stop()

    train(SMALL, {"env.id": make, "run.steps": 20_000, "run.return_window": 20}, [raise_level])
    by_client = {}
    for line in lines("out", "episodes"):
        by_client.setdefault(line["client"], []).append(line["return"])
    assert [(sorted(returns) == returns, set(returns)) for returns in by_client.values()] == [(True, {0, 6, 9})] * 4
    assert checkpoint("out")[1]["env_params"] == {"level": 2, "bonus": 1}


def test_the_config_has_the_first_params_and_an_evaluation_may_change_them():
    changes = {"env.id": Levelled, "env.params": {"level": 1, "bonus": 1}, "run.steps": 50}
    result = train(SMALL, {**changes, "eval.env.params": {"level": 5, "bonus": 0}})
    assert (result["return_mean"], result["eval_return_mean"]) == (6, 15)
    assert train(SMALL, {**changes, "eval": {}, "run.dir": "plain"})["eval_return_mean"] == 6


def test_a_run_that_a_callback_stops_is_evaluated_and_calls_back_no_more():
    calls = []
    result = train(SMALL, {"run.steps": 1e9, "eval": {}}, lambda run, metrics: calls.append(run.stop()))
    assert (len(calls), result["eval_return_mean"]) == (1, 3)


@pytest.mark.slow
def test_a_simulator_that_joins_late_has_the_params_from_its_first_episode():
    def make(context):
        while context.index == 1 and not Path("set").exists():
            threading.Event().wait(0.05)
        return Levelled()

    def callback(run, metrics):
        run.set_env_params({"level": 5, "bonus": 0})
        Path("set").touch()
        if any(line["client"].endswith("/1") for line in lines("out", "episodes")):
            run.stop()

    train(SMALL, {"env.id": make, "env.count": 2, "simulators.processes": 2, "run.steps": 1e9}, [callback])
    assert {line["return"] for line in lines("out", "episodes") if line["client"].endswith("/1")} == {15}


@pytest.mark.parametrize("processes", [0, 1])
def test_params_that_cannot_arrive_are_an_error_and_bring_no_restart(processes, caplog):
    overrides = {"env.id": lambda: SyncVectorEnv([Toy]), "run.steps": 1e9, "simulators.processes": processes}
    with pytest.raises(RunError, match=r"resets itself\. Use AutoresetMode\.DISABLED"):
        train(SMALL, overrides, lambda run, _: run.set_env_params({"a": 1}))
    assert "restarted" not in caplog.text


def test_a_finished_run_frees_its_networks_without_waiting_for_the_garbage_collector(monkeypatch):
    policies, update = weakref.WeakSet(), Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, *rest: policies.add(self.policy) or update(self, *rest))
    alive_at_reports = []
    gc.disable()
    try:
        train(SMALL, {"run.steps": 100}, lambda run, metrics: alive_at_reports.append(len(policies)))
        assert (alive_at_reports[-1], len(policies)) == (1, 0)
    finally:
        gc.enable()


@pytest.mark.slow
def test_thirty_runs_however_they_end_leave_the_process_as_it_was():
    class NotANumber(PPO):
        def loss(self, policy, batch):
            return batch.now.value.mean() * torch.rand(()) * np.nan, {}

    def state():
        gc.collect()
        me = psutil.Process()
        return {
            "processes": me.children(recursive=True),
            "threads": threading.active_count(),
            "descriptors": me.num_fds(),
            "policies": sum(type(thing) is ActorCritic for thing in gc.get_objects()),
            "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
            "denormals": (torch.tensor(1e-39) * 1).item(),
            "generators": hash(
                str((torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()))  # noqa: NPY002
            ),
            "path": list(sys.path),
        }

    def run(index):
        endless, stop = {"run.steps": 1e9}, [lambda run, metrics: run.stop()]
        changes, callbacks = [
            ({"run.steps": 100, "eval": {"every_steps": 50}}, []),
            (endless, stop),
            (endless, [trouble]),
            ({"env.id": toy("Faulty"), "env.kwargs": {"fault": "raise", "at": 9}, "simulators.max_restarts": 0}, []),
            ({"algorithm.name": NotANumber}, []),
        ][index % 5]
        with suppress(RunError, KeyError):
            train(SMALL, {**changes, "run.dir": f"{index}", "simulators.processes": int(index % 6 == 1)}, callbacks)
        return summary(f"{index}")["status"]

    before = state()
    statuses = [run(index) for index in range(10)]
    memory, native_threads = psutil.Process().memory_info().rss, psutil.Process().num_threads()
    statuses += [run(index) for index in range(10, 30)]
    assert statuses == ["finished", "finished", "failed", "failed", "failed"] * 6
    assert state() == before
    assert psutil.Process().num_threads() <= native_threads
    assert psutil.Process().memory_info().rss < memory + 20 * 2**20


def test_a_registered_factory_gets_a_context_too(monkeypatch):
    seen = []
    spec = gymnasium.envs.registration.EnvSpec("Told-v0", lambda context: seen.append(context) or Toy())
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    train(SMALL, {"env.id": spec.id, "run.steps": 10})
    assert [(context.mode, context["index"]) for context in seen] == [("probe", 0), *(("train", i) for i in range(4))]
    assert len({context.seed for context in seen[1:]}) == 4
