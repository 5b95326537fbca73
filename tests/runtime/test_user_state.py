"""Checkpoints keep the `state_dict()` of callbacks, masters, wrappers and environments."""

import collections
import threading

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import checkpoint, lines, run_toy
from toys import Climbing, Counts, Doubling, toy

from simmaster import ConfigError, RunError, TrainingMaster, evaluate, train
from simmaster.state_codec import load_states, save_states

OUT = {"run.dir": "out"}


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
    result = run_toy(toy("Climbing"), 20, {**OUT, "env.count": 1, "eval.episodes": 1})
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


class Bonus(Counts, gymnasium.RewardWrapper):
    def __init__(self, env, count):
        super().__init__(env)
        self.count = count

    def reward(self, reward):
        return reward + self.count


def test_a_wrapper_that_an_evaluation_gives_other_arguments_keeps_them_and_the_rest_is_restored():
    trained, judged = ([{"id": f"{__file__}:Bonus", "kwargs": {"count": count}}] for count in (100, 900))
    settings = {**OUT, "env.count": 1, "env.wrappers": trained, "eval": {"episodes": 1, "env.wrappers": judged}}
    assert run_toy(Climbing, 20, settings)["eval_return_mean"] == 921
    assert evaluate("out", {"env.id": toy("Climbing")}, episodes=1)["return_mean"] == 921


def test_counts_come_back_in_their_containers():
    visits = collections.Counter("aab"), collections.defaultdict(list, {(1, 2): [3]})
    assert repr(after_saving(visits)) == repr(visits)
