"""Old Gym's environments, and vector ones."""

import sys
import types

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import group_of, lines, run_toy, step
from toys import FewLegal, Toy

from simmaster import RunError, evaluate
from simmaster.envs.old_gym import modernise
from simmaster.learn.learner import Learner
from simmaster.spaces.leaves import ROOT
from simmaster.wire.messages import FIRST, TERMINATED, TRUNCATED


class Old:
    """As Gym 0.21 had it, with spaces that are not Gymnasium's."""

    observation_space = type("Box", (), {"low": np.float32([0]), "high": np.float32([9]), "dtype": np.float32})()
    action_space = type("Discrete", (), {"n": 2})()

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.t = 0
        return [self.rng.random()]

    def step(self, action):
        self.t += 1
        return [self.t], 1, self.t == 2, {"TimeLimit.truncated": bool(action)}


@pytest.mark.parametrize(("action", "flag"), [(0, TERMINATED), (1, TRUNCATED)])
def test_an_old_environment_is_seeded_wrapped_and_tells_a_time_limit_from_a_death(action, flag):
    wrappers = [{"id": gymnasium.wrappers.TransformReward, "kwargs": {"func": lambda reward: 5 * reward}}]
    with group_of(Old, [0, 1], env={"wrappers": wrappers}) as group, group_of(Old) as again:
        first, second = group.reset().rows.observation[ROOT].ravel()
        assert again.reset().rows.observation[ROOT].item() == first != second
        step(group)
        last = step(group, action)
    assert (last.rows.flags[0], last.episodes[0][:3]) == (FIRST | flag, (0, 10, 2))


def test_a_gymnasium_subclass_may_keep_the_old_results():
    class Half(Toy):
        def reset(self, seed=None):
            return super().reset(seed=seed)[0]

        def step(self, action):
            observation, reward, over, _, info = super().step(action)
            return observation, reward, over, info

    assert run_toy(Half, 100)["return_mean"] == 3


def test_an_id_in_old_gyms_registry_is_made_by_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", types.SimpleNamespace(make=lambda name: Old()))
    monkeypatch.setitem(
        sys.modules, "gym.envs.registration", types.SimpleNamespace(registry={"Old-v0": None, "Acrobot-v1": None})
    )
    for name, actions in {"json:Old-v0": 2, "gym:Acrobot-v1": 2, "json:Acrobot-v1": 3}.items():
        with group_of(name) as group:
            assert group.spaces.action.n == actions


def test_an_old_wrapper_gets_the_old_environment_and_attributes_reach_it():
    class OldWrapper:
        def __init__(self, env):
            self.unwrapped, self.observation_space, self.action_space = env, env.observation_space, env.action_space
            self.seed, self.step, self.reset = env.seed, env.step, lambda: [env.reset()[0] + 5]

    with group_of(Old, env={"wrappers": [OldWrapper]}) as group:
        assert 5 < group.reset().rows.observation[ROOT].item() < 6
    env = gymnasium.Wrapper(modernise(old := Old()))
    env.reset(seed=0)
    env.set_wrapper_attr("t", 7)
    assert old.t == 7


class Counting(Toy):
    """Ends at its own `length`, by a time limit if that is odd. Each step pays the count that it reaches."""

    def pay(self, action):
        assert action == self.t % 2
        return float(self.t)

    def info(self):
        return {"count": self.t, "action_mask": np.int8([self.t % 2, 1 - self.t % 2])}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("lengths", [(1, 2, 3), (3, 3)])
def test_a_vector_environment_gives_the_same_transitions_in_any_mode(mode, lengths, monkeypatch):
    batches, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda self, s, *rest: batches.append(s) or update(self, s, *rest))

    def make():
        return SyncVectorEnv([lambda n=n: Counting(length=n, time_limit=n % 2) for n in lengths], autoreset_mode=mode)

    changes = {
        "env.count": 6,
        "algorithm.lr": 0,
        "policy.normalize_observations": False,
        "algorithm.normalize_returns": False,
    }
    summary = run_toy(make, 400, changes)
    episodes = {(e["length"], e["return"], e["info"]["count"]) for e in lines(summary["run_dir"], "episodes")}
    assert episodes == {(n, n * (n + 1) / 2, n) for n in lengths}
    assert sum(batch.rows for batch in batches) == summary["steps"]
    values = {}
    for batch in batches:
        seen, valid, ended = batch.observation[ROOT][..., 0], batch.valid, batch.terminated | batch.truncated
        assert ((batch.reward == seen + 1) & (batch.first == (seen == 0)))[valid].all()
        assert (batch.first[1:] == ended[:-1])[valid[1:]].all()
        values |= dict(zip(seen[valid], batch.value[valid], strict=True))
        assert (abs(batch.next_value[batch.truncated] - values[0]) > 1e-4).all()  # Not the next episode's first.
    assert evaluate(summary["run_dir"], {"env.id": make}, episodes=6)["lengths"] == list(lengths) * (6 // len(lengths))


def test_a_fixed_vector_rounds_the_count_up_and_a_resizable_one_follows_it(caplog):
    def clients(summary):
        return len({line["client"] for line in lines(summary["run_dir"], "episodes")})

    fixed = run_toy(lambda: gymnasium.make_vec("CartPole-v1", 4), 2000, {"env.count": 7, "simulators.processes": 1})
    assert clients(fixed) == 8
    assert "env.count becomes 8 in place of 7" in caplog.text
    assert clients(run_toy("gymnasium:make_vec", 2000, {"env.count": 7}, id="CartPole-v1")) == 7


def test_a_fault_in_a_vector_environment_names_its_row():
    makers = [lambda at=at: FewLegal("info", empty_at=at) for at in (None, None, 4)]
    with pytest.raises(RunError, match=r"environment 2 at its step \d: the action_mask is empty"):
        run_toy(lambda: SyncVectorEnv(makers), 400, {"env.count": 3})
