"""When CUDA graphs are captured, replayed and destroyed."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import run_toy, wait_for
from toys import Toy

import simmaster
from simmaster.config.schema import PolicyConfig
from simmaster.learn.handle import LearnerHandle
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.cuda.graphs import Graphs
from simmaster.policy.cuda.recording import GraphRecording
from simmaster.policy.cuda.staging import Staging
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.stopwatch import Stopwatch

ON_GPU = {"run.device": "cuda", "algorithm.segment_steps": 4, "algorithm.epochs": 1}
ROWS = np.arange(3.0)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def graphs_of(function):
    return Graphs(function, Staging(torch.device("cuda")))


def while_capturing(action):
    """A function that doubles its rows. Its first call warms up, so it calls `action` in its second."""
    calls = []

    def double(rows):
        calls.append(None)
        if len(calls) == 2:
            action()
        return 2 * rows

    return double


def small_policy():
    return ActorCritic(Spaces(Toy.observation_space, spaces.Discrete(2)), PolicyConfig()).to("cuda")


def act(predictor):
    return predictor.predict({"": np.ones((3, 1), np.float32)}, np.zeros((3, 0), np.float32), None)


def test_graphs_end_with_their_run_though_the_user_keeps_its_master(graphs):
    kept = []

    class Kept(simmaster.TrainingMaster):
        def _on_episode(self, record):
            kept.append(self)

    run_toy("Constant", 64, ON_GPU | {"master.class": Kept})
    assert kept
    assert (graphs.made, len(graphs.alive)) == (1, 0)


def test_graphs_end_with_a_failed_run_though_its_traceback_is_kept(graphs, monkeypatch):
    def fail(self):
        raise OSError("planted")

    monkeypatch.setattr(GraphRecording, "replay", fail)  # Between a graph's capture and its replay.
    with pytest.raises((simmaster.RunError, simmaster.ConfigError), match="planted") as kept:
        run_toy("Constant", 64, ON_GPU)
    assert kept.value.__traceback__
    assert (graphs.made, len(graphs.alive)) == (1, 0)


def test_a_dropped_predictors_graphs_do_not_wait_for_the_collector(graphs, no_collector):
    act(Predictor(small_policy(), np.random.default_rng(0)))
    assert (graphs.made, len(graphs.alive)) == (1, 0)


def test_the_collector_cannot_destroy_a_graph_during_a_capture(graphs):
    garbage = [[graphs_of(torch.neg)]]
    garbage[0][0](ROWS)
    garbage[0].append(garbage[0])

    def make_the_collector_due():
        garbage.clear()
        assert not gc.isenabled()
        return [[] for _ in range(100_000)]

    assert graphs_of(while_capturing(make_the_collector_due))(ROWS).tolist() == [0, 2, 4]
    assert gc.isenabled()


def test_a_capture_leaves_the_collector_off_if_the_user_had_it_off(graphs, no_collector):
    graphs_of(torch.neg)(ROWS)
    assert (graphs.made, gc.isenabled()) == (1, False)


@pytest.mark.parametrize("other", ["captures", "destroys"])
def test_another_thread_waits_for_a_capture_to_end_before_it(gpu, other):
    theirs = [graphs_of(torch.neg)]
    theirs[0](ROWS)
    work = theirs.clear if other == "destroys" else lambda: theirs[0](np.arange(20.0))
    with ThreadPoolExecutor(1) as pool:
        started = []

        def start_the_other():
            started.append(pool.submit(work))
            with pytest.raises(TimeoutError):
                started[0].result(0.3)

        assert graphs_of(while_capturing(start_the_other))(ROWS).tolist() == [0, 2, 4]
        started[0].result(60)


def test_a_learner_draws_no_random_number_during_a_capture(gpu):
    done, draws = threading.Event(), []

    def update(batch, before_step):
        while not done.is_set():
            before_step()
            draws.append(torch.rand(1, device="cuda"))
        return {}

    learner = SimpleNamespace(policy=small_policy(), updates=0, skipped=0, update=update, acting_weights=list)
    handle = LearnerHandle(learner, lambda step, waiting: torch.get_num_threads())
    handle.submit(None)
    handle.start(lambda: None, Stopwatch())
    try:
        wait_for(lambda: draws)
        graphs_of(while_capturing(lambda: time.sleep(0.1)))(ROWS)  # Long enough for many draws.
        before = len(draws)
        wait_for(lambda: len(draws) > before or handle.error)
    finally:
        done.set()
        handle.stop()
        handle.thread.join()
    assert handle.error is None


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "global"])
def test_a_forward_hook_is_called_for_every_batch(graphs, kind):
    policy, calls = small_policy(), []

    def hook(module, *_):
        calls.append(getattr(module, "out_features", None))

    if kind == "global":
        handle = torch.nn.modules.module.register_module_forward_hook(hook)
    else:
        handle = getattr(policy.value_head, f"register_{kind}_hook")(hook)
    with handle:
        predictor = Predictor(policy, np.random.default_rng(0))
        for _ in range(5):
            act(predictor)
    assert (calls.count(1), graphs.made) == (5, 0)
