"""Q-values on tasks with known answers, and tasks that need masks, memory or hindsight."""

import numpy as np
import pytest
from gymnasium import spaces
from replayed import Corridor, replayed, run
from support import checkpoint, lines, onnx_runner, slow
from toys import Toy, toy

from simmaster import evaluate, load_policy

GAMMA = 0.8
NO_ENTROPY = {"algorithm.temperature": 1e-7, "algorithm.entropy_per_dimension": None}
FORMS = {
    "dqn": ("dqn", {}),
    "plain": ("sac", NO_ENTROPY | {"algorithm.variant": "plain"}),
    "xqc": ("sac", NO_ENTROPY | {"algorithm.lr": 2e-2, "algorithm.minibatch_size": 64}),
}


def values(form, name, n_step, states, **kwargs):
    algorithm, settings = FORMS[form]
    settings = settings | {"algorithm.gamma": GAMMA, "algorithm.n_step": n_step, "algorithm.final_lr_share": 0}
    run(algorithm, replayed(name), 1500, settings, continuous=algorithm == "sac", **kwargs)
    return list(map(load_policy("out").value, range(states)))


def cases(*quick):
    return [pytest.param(f, n, marks=() if (f, n) in quick else pytest.mark.slow) for f in FORMS for n in (1, 3)]


@pytest.mark.parametrize(("form", "n_step"), cases(("dqn", 3), ("xqc", 3)))
def test_an_ending_stops_the_return(form, n_step):
    assert values(form, "Corridor", n_step, 4) == pytest.approx(
        [(1 - GAMMA**k) / (1 - GAMMA) for k in (4, 3, 2, 1)], abs=0.1
    )


@pytest.mark.parametrize(("form", "n_step"), cases(("dqn", 1), ("plain", 3)))
def test_a_time_limit_does_not(form, n_step):
    assert values(form, "Corridor", n_step, 4, time_limit=True) == pytest.approx([1 / (1 - GAMMA)] * 4, abs=0.2)


@pytest.mark.parametrize(("form", "n_step"), cases(("dqn", 3)))
def test_a_time_limit_bootstraps_from_the_true_last_observation(form, n_step):
    assert values(form, "Cliff", n_step, 2) == pytest.approx([GAMMA, 1], abs=0.04)


@pytest.mark.parametrize("form", slow("dqn", "xqc"))
@pytest.mark.parametrize("wage", [1e-6, -1e6])
def test_rewards_may_have_any_unit(form, wage):
    assert np.divide(values(form, "Corridor", 1, 4, wage=wage, time_limit=True), wage) == pytest.approx(
        [5] * 4, abs=0.2
    )


class Temptation(Toy):
    """Action 1 pays 5 in the first step, and is illegal in the second, which looks the same but for its mask."""

    length = 2

    def __init__(self, where):
        super().__init__(where=where)
        if where == "observation":
            self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2))

    def observe(self):
        return {"action_mask": self.mask()} if self.where == "observation" else np.float32([self.t])

    def mask(self):
        return np.int8([1, self.t == 0])

    def pay(self, action):
        assert self.t == 1 or action == 0
        return 5.0 * action

    def info(self):
        return {"action_mask": self.mask()} if self.where == "info" else {}


@pytest.mark.parametrize("where", ["info", *slow("observation")])
@pytest.mark.parametrize("compiled", [True, *slow(False)])
def test_masks_apply_to_exploring_acting_and_the_target(where, compiled):
    run("dqn", Temptation, 1200, {"algorithm.n_step": 1, "run.compile": compiled}, where=where)
    policy, first = load_policy("out"), Temptation(where).reset()[0]
    assert policy.value(first) == pytest.approx(5, abs=0.1)
    assert policy.probabilities(first, action_mask=[1, 1]).tolist() == [0, 1]
    assert policy.act(first, action_mask=[1, 0]) == 0


def test_a_gru_remembers():
    run("dqn", toy("Cue"), 900, {"policy.recurrent": "gru", "policy.recurrent_size": 16})
    assert evaluate("out", episodes=20)["return_mean"] == 2  # With no memory the best is 1.5.


class Switches(Toy):
    """Pays for each of three choices that matches what it shows."""

    observation_space = spaces.MultiDiscrete([2, 3, 2])
    action_space = spaces.Dict(a=spaces.Discrete(2, start=5), b=spaces.MultiDiscrete([3, 2]))
    length = 1

    def observe(self):
        if self.t == 0:
            self.wanted = self.np_random.integers([2, 3, 2])
        return self.wanted

    def pay(self, action):
        return float(np.sum(self.wanted == [action["a"] - 5, *action["b"]]))


@pytest.mark.slow
def test_an_action_of_several_choices_is_learned_valued_and_exported():
    run("dqn", Switches, 1500)
    assert evaluate("out", {"env.id": Switches}, episodes=20)["return_mean"] == 3
    assert load_policy("out").value(np.array([1, 2, 0])) == pytest.approx(3, abs=0.2)
    exported = onnx_runner("out")({"observation": np.array([[1, 2, 0]])})
    assert (exported["action.a"].tolist(), exported["action.b"].tolist()) == ([6], [[2, 0]])


@pytest.mark.parametrize("variant", slow("xqc", "plain"))
def test_sac_aims_within_bounds_of_its_own_and_its_export_agrees(variant):
    run("sac", toy("Aim"), 2500, {"algorithm.variant": variant, "algorithm.actor_every": 1})
    assert evaluate("out", episodes=20, greedy=True)["return_mean"] > 1.85  # The middle alone earns 1.33.
    exported = onnx_runner("out")({"observation.cue": np.float32([[0.5]]), "observation.turn": np.array([1])})
    assert exported["action"][0] == pytest.approx(
        load_policy("out").act({"cue": [0.5], "turn": 1}, greedy=True), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "dqn"])
@pytest.mark.parametrize("hindsight", ["auto", False])
def test_a_sparse_goal_is_reached_only_with_hindsight(algorithm, hindsight):
    settings = {"algorithm.hindsight": hindsight, "policy.network_kwargs.hidden": [64, 64], "algorithm.gamma": 0.9}
    settings |= {"algorithm.lr": 2e-3, "algorithm.minibatch_size": 128, "algorithm.target_tau": 0.02}
    settings |= {"policy.critics.hidden": [64, 64]} if algorithm == "sac" else {}
    run(algorithm, "simmaster/Reach-v0", 20_000, settings, discrete=algorithm == "dqn")
    success = evaluate("out", episodes=50, greedy=True)["info"]["success"]
    assert success >= 0.9 if hindsight else success <= 0.1


@pytest.mark.parametrize("ratio", [0.3, 2])
def test_updates_per_step_holds_across_a_resume(ratio):
    settings = {"algorithm.updates_per_step": ratio, "algorithm.learning_starts": 50, "algorithm.update_every": 7}
    for steps in (40, 130, 300):
        summary = run("dqn", Corridor, steps, settings)
        assert summary["updates"] == int(ratio * max(0, summary["steps"] - 50) + 1e-9)
        assert lines("out", "metrics")[-1]["replay_steps"] == checkpoint("out")[0]["default/steps"] == summary["steps"]
