"""Checkpoints keep the `state_dict()` of callbacks, masters, wrappers and environments."""

import collections
import os
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import checkpoint, lines, run_toy
from toys import Toy

from simmaster import ConfigError, RunError, TrainingMaster, evaluate, train
from simmaster.user_state import load_states, save_states

OUT = {"run.dir": "out"}


class Counts:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Climbing(Counts, Toy):
    """Each episode pays its own number."""

    length, dies_at = 1, None

    def reset(self, **arguments):
        self.count += 1
        return super().reset(**arguments)

    def pay(self, action):
        if self.count == self.dies_at and not Path("died").exists():
            Path("died").touch()
            os._exit(3)
        return self.count


class Doubling(Counts, gymnasium.Wrapper):
    def step(self, action):
        *outcome, _ = self.env.step(action)
        self.count += 2
        return *outcome, {"doubled": self.count}


def test_a_callback_and_a_master_carry_on_where_they_were():
    class Reports(Counts):
        def __call__(self, run, metrics):
            self.count += 1

    class Master(Counts, TrainingMaster):
        def _on_episode(self, record):
            self.count = record["number"] = self.count + 1

    for steps in (300, 600):
        run_toy("Toy", steps, {**OUT, "master.class": Master, "run.checkpoint_seconds": 0.01}, callback := Reports())
    assert callback.count == len(lines("out", "metrics"))
    assert [line["number"] for line in lines("out", "episodes")] == list(range(1, len(lines("out", "episodes")) + 1))


@pytest.mark.parametrize("dies_at", [None, 30])
def test_an_environment_and_its_wrapper_carry_on_after_a_resume_and_a_restart(dies_at):
    settings = {**OUT, "env.count": 1, "env.wrappers": [Doubling], "simulators.processes": int(bool(dies_at))}
    for steps, processes in ((50, settings["simulators.processes"]), (100, 0)):
        result = run_toy(Climbing, steps, {**settings, "simulators.processes": processes}, dies_at=dies_at)
    played = [(line["return"], line["info"]["doubled"]) for line in lines("out", "episodes")]
    assert (played, result["restarts"]) == ([(n, 2 * n) for n in range(1, 101)], bool(dies_at))


def test_finite_differences_keep_their_environments_states():
    config = {"algorithm": {"name": "finite_differences", "batch_size": 4}, "env": {"id": Climbing, "count": 1}}

    for steps in (20, 40):
        train(config, {**OUT, "run.steps": steps, "simulators.processes": 0})
    assert [line["return"] for line in lines("out", "episodes")] == list(range(1, 41))


def test_an_evaluation_starts_from_the_trained_state_unless_it_changes_the_arguments():
    result = run_toy(f"{__file__}:Climbing", 20, {**OUT, "env.count": 1, "eval.episodes": 1})
    assert result["eval_return_mean"] == evaluate("out", episodes=1)["return_mean"] == 21
    assert evaluate("out", {"env.kwargs.count": 5}, episodes=1)["return_mean"] == 6


def test_a_state_that_is_not_plain_data_is_named_and_costs_no_weights():
    class Hoarder(Counts):
        def __call__(self, run, metrics):
            self.count = threading.Lock()

    with pytest.raises(RunError, match=r"Hoarder\.state_dict\(\) cannot be saved: .* a lock"):
        run_toy("Toy", 300, OUT, hoarder := Hoarder())
    assert checkpoint("out")[1]["steps"] >= 300
    with pytest.raises(ConfigError, match="cannot be saved"):
        run_toy("Toy", 300, {"run.dir": "other"}, hoarder)


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
values = st.recursive(
    plain | arrays(st.sampled_from(["f2", "i8", "?"]), (2, 0)) | st.integers(0, 9).map(np.int16) | st.sets(plain),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(plain | st.tuples(plain), inner, max_size=3)
        | st.lists(inner, max_size=2).map(lambda items: collections.deque(items, 3))
    ),
    max_leaves=6,
)


def after_saving(value):
    before, after = Counts(), Counts()
    before.count = value
    load_states([after], save_states([before]))
    return after.count


@given(values)
def test_a_state_comes_back_with_its_types(value):
    assert sorted(repr(after_saving(value))) == sorted(repr(value))  # A set's order may differ.


def test_a_generators_and_a_modules_states_come_back():
    rng, module = np.random.default_rng(0), torch.nn.Linear(2, 2)
    generator, weights = after_saving((rng.bit_generator.state, module.state_dict()))
    assert generator == rng.bit_generator.state
    torch.testing.assert_close(weights, module.state_dict(), rtol=0, atol=0)
