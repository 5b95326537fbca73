"""Evaluation, resume and export see the task that was trained."""

import collections
import shutil
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from support import command, lines, onnx_runner, run_toy
from toys import Levelled, Toy, module_paying, toy

from simmaster import ConfigError, evaluate, load_policy, train

OUT = {"run.dir": "out"}


class Lookup(Toy):
    """Pays 1 if its arguments have the types that they were given with."""

    length = 1

    def pay(self, action):
        return float(self.goal == (1, 2) and self.prizes.get((1, 2)) == 1 and type(self.rate) is np.float32)


def test_arguments_come_back_with_their_types():
    kwargs = {"goal": (1, 2), "prizes": {(1, 2): 1}, "rate": np.float32(0.1)}
    assert run_toy(f"{__file__}:Lookup", 50, OUT, **kwargs)["return_mean"] == 1
    assert evaluate("out")["return_mean"] == 1
    assert train("out/config.yaml", {**OUT, "run.steps": 300})["return_mean"] == 1


@pytest.mark.parametrize("thing", [collections.OrderedDict(a=1), collections.namedtuple("Pair", "a b")(1, 2)])
def test_an_argument_whose_class_a_file_would_lose_must_be_given_again(thing):
    run_toy("Toy", 20, OUT, thing=thing)
    with pytest.raises(ConfigError, match=r"env\.kwargs\.thing was a Python object"):
        evaluate("out")
    assert run_toy("Toy", 60, OUT, thing=thing)["steps"] >= 60


@pytest.mark.parametrize(("changes", "score"), [({}, 7), ({"params": {"level": 3}}, 3), ({"params": None}, 1)])
def test_an_evaluation_has_the_runs_params_unless_it_sets_its_own(changes, score):
    result = run_toy(toy("Levelled"), 50, {**OUT, "env.params": {"level": 7}, "eval": {"env": changes}})
    assert (result["return_mean"], result["eval_return_mean"], evaluate("out")["return_mean"]) == (7, score, score)


def test_params_keep_their_keys_through_a_callback_and_a_resume():
    settings = {**OUT, "env.params": {"bonus": {1: 10}}, "simulators.processes": 1, "run.return_window": 5}
    result = run_toy(Levelled, 3000, settings, lambda run, _: run.set_env_params({"level": 2}))
    assert (
        result["return_mean"] == run_toy(Levelled, 3100, {**settings, "simulators.processes": 0})["return_mean"] == 12
    )


class Held(Toy):
    """Shows 1000 or 1001 for a whole episode, and pays for naming it. Fresh statistics would make both look like 0."""

    length = 20

    def observe(self):
        if self.t == 0:
            self.bit = int(self.np_random.integers(2))
        return np.float32([1000 + self.bit])

    def pay(self, action):
        return float(action == self.bit)


def as_in_cleanrl():
    env = wrappers.NormalizeObservation(Held())
    env = wrappers.TransformObservation(env, lambda seen: np.clip(seen, -5, 5), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def as_a_vector(num_envs):
    env = gymnasium.vector.SyncVectorEnv([Held] * num_envs)
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Held", {"env.wrappers": ["gymnasium.wrappers:NormalizeObservation"], "policy.normalize_observations": False}),
        ("as_in_cleanrl", {}),
        ("as_a_vector", {}),
    ],
)
def test_gymnasiums_normalisers_score_everywhere_as_in_training_and_scores_are_raw(name, settings):
    settings = {**OUT, **settings, "run.return_window": 16, "algorithm.gamma": 0.5}
    assert 18.5 < run_toy(f"{__file__}:{name}", 3000, settings)["return_mean"] <= 20
    assert evaluate("out", greedy=True)["returns"] == [20] * 10
    assert [load_policy("out").act([1000 + bit], greedy=True) for bit in (0, 1)] == [0, 1]
    if name == "Held":
        assert onnx_runner("out")({"observation": np.float32([[1000], [1001]])})["action"].tolist() == [0, 1]
    before = len(lines("out", "episodes"))
    run_toy(f"{__file__}:{name}", 3300, settings)
    assert np.mean([line["return"] for line in lines("out", "episodes")[before:]]) > 18


def test_the_statistics_of_normalised_rewards_carry_on_after_a_resume(learned):
    settings = {**OUT, "env.wrappers": ["gymnasium.wrappers:NormalizeReward"], "algorithm.epochs": 1}
    run_toy("Toy", 1000, settings)
    settled = learned[-1].reward.mean()
    learned.clear()
    run_toy("Toy", 1128, settings)
    np.testing.assert_allclose(learned[0].reward[learned[0].valid], settled, rtol=0.05)


def test_a_wrapper_that_only_rearranges_normalised_numbers_is_taken_and_one_that_computes_is_refused():
    def make(outer):
        return lambda: outer(wrappers.NormalizeObservation(Held()))

    assert run_toy(make(lambda env: wrappers.FrameStackObservation(env, 2)), 50)["status"] == "finished"
    with pytest.raises(ConfigError, match="computes with what NormalizeObservation gives"):
        run_toy(make(lambda env: wrappers.TransformObservation(env, np.tanh, spaces.Box(-1, 1, (1,)))), 50)


@pytest.mark.slow
def test_a_copied_project_uses_its_own_files_and_says_that_they_have_changed():
    Path("first").mkdir()
    Path("first/wage.py").write_text("WAGE = 1\n")
    Path("first/task.py").write_text(module_paying("wage.WAGE", "import wage"))
    small = ["env.count=2", "simulators.processes=0", "run.return_window=4"]
    assert command("train", "env.id=first/task.py:make", "run.dir=first/runs/a", "run.steps=20", *small).returncode == 0
    shutil.copytree("first", "copy", ignore=shutil.ignore_patterns("__pycache__"))
    Path("copy/wage.py").write_text("WAGE = 22\n")
    for result in (command("eval", "copy/runs/a"), command("train", "run.dir=copy/runs/a", "run.steps=60")):
        assert "return 22" in result.stdout
        assert "wage.py has changed" in result.stderr
    assert str(Path("copy/task.py").absolute()) in Path("copy/runs/a/config.yaml").read_text()


def test_files_of_one_name_are_each_watched_for_changes(caplog):
    for folder in ("task", "net"):
        Path(folder).mkdir()
    Path("task/main.py").write_text(module_paying("1", ""))
    Path("net/main.py").write_text(network := "import torch\n\ndef make(space):\n    return torch.nn.Linear(1, 4)\n")
    run_toy("task/main.py:make", 20, OUT | {"policy.network": "net/main.py:make"})
    evaluate("out", episodes=1)
    assert "changed" not in caplog.text
    Path("net/main.py").write_text(network + "# Another version.\n")
    train("out/config.yaml", OUT | {"run.steps": 60})
    assert "net/main.py has changed" in caplog.text


def test_one_process_runs_each_projects_own_helpers_as_they_are_now():
    for project, wage in (("a", 1), ("b", 22), ("b", 333)):
        Path(project, "pay").mkdir(parents=True, exist_ok=True)
        Path(project, "pay/rates.py").write_text(f"WAGE = {wage}\n")
        Path(project, "job.py").write_text(module_paying("WAGE", "from pay.rates import WAGE"))
        assert run_toy(f"{project}/job.py:make", 20)["return_mean"] == wage


def test_each_copy_gets_arguments_of_its_own_to_take_apart():
    def make(settings):
        return Toy(length=settings.pop("length", 1))

    train(
        {"env": {"id": make, "count": 3, "kwargs.settings": {"length": 7}}, "run.steps": 99, "simulators.processes": 0},
        OUT,
    )
    assert {line["length"] for line in lines("out", "episodes")} == {7}
    assert "length: 7" in Path("out/config.yaml").read_text()


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_network_whose_random_numbers_a_checkpoint_would_lose_is_refused(is_buffer):
    class Fourier(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.fixed = torch.ones(4)
            (self.register_buffer if is_buffer else self.__setattr__)("basis", torch.randn(1, 4))

        def forward(self, observation):
            return (observation @ self.basis).sin() * self.fixed

    with nullcontext() if is_buffer else pytest.raises(ConfigError, match="register_buffer"):
        assert run_toy("Toy", 20, {"policy.network": Fourier})["status"] == "finished"
