import gc
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from toys import Faulty, Mixed, Parent, Toy

from simulators import MultiprocessingEnv


class Chatty(Mixed):
    """Nested spaces, endings of both kinds, and infos whose keys come and go."""

    def info(self):
        if self.t == 0:
            self.length, self.time_limit = self.np_random.integers(1, 5), bool(self.np_random.integers(2))
        return {"t": self.t, "more": {"pose": np.array(self.pose)}} if self.bright else {"name": "dark"}


def assert_alike(ours, theirs, steps=120, forget=lambda result: result):
    with closing(ours), closing(theirs):
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        assert ours.metadata == theirs.metadata
        assert data_equivalence(ours.reset(seed=3), theirs.reset(seed=3), exact=True)
        theirs.action_space.seed(0)
        endings = 0
        for _ in range(steps):
            action = theirs.action_space.sample()
            result = theirs.step(action)
            assert data_equivalence(forget(ours.step(action)), forget(result), exact=True)
            endings += (ended := result[2] | result[3]).sum()
            if ended.any() and theirs.metadata["autoreset_mode"] == AutoresetMode.DISABLED:
                assert data_equivalence(*(env.reset(options={"reset_mask": ended}) for env in (ours, theirs)), True)
        assert endings > 5


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("make", [partial(gymnasium.make, "CartPole-v1"), Chatty])
def test_it_gives_what_gymnasiums_own_does_step_for_step(make, mode):
    assert_alike(MultiprocessingEnv(make, 5, 2, autoreset_mode=mode), SyncVectorEnv([make] * 5, autoreset_mode=mode))


def test_it_works_under_gymnasiums_vector_wrappers():
    def wrap(env):
        env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(env)))
        return wrappers.DictInfoToList(wrappers.ClipReward(env, 0, 5))

    def without_times(result):
        return *result[:4], [{key: info["episode"][key] for key in "rl"} if info else {} for info in result[4]]

    ours = MultiprocessingEnv("CartPole-v1", 3, 1, autoreset_mode="NextStep")
    assert_alike(wrap(ours), wrap(gymnasium.make_vec("CartPole-v1", 3, "sync")), forget=without_times)


def test_it_is_configured_and_seeded_before_any_worker_starts():
    with MultiprocessingEnv("CartPole-v1") as env:
        env.configure(n=3, pool_size=2)
        env.seed([5, 9, 5])
        assert (env.num_envs, psutil.Process().children()) == (3, [])
        first, _ = env.reset()
        assert first[0].tolist() == first[2].tolist() == gymnasium.make("CartPole-v1").reset(seed=5)[0].tolist()
        assert env.np_random_seed == (5, 9, 5)
        assert not np.array_equal(env.reset()[0], first)
        with pytest.raises(RuntimeError, match="have started"):
            env.configure(n=4)


def test_a_masked_slot_is_frozen_until_the_next_reset():
    with MultiprocessingEnv(Toy, 2, 1) as env:
        env.reset()
        env.step([0, 0])
        env.mask(1)
        env.step([0, 0])
        seen, reward, terminated, _, _ = env.step([0, None])
        assert (seen.tolist(), reward.tolist(), terminated.tolist()) == ([[0], [1]], [1, 0], [True, False])
        assert (env.masked.tolist(), env.get_attr("total")) == ([False, True], (3, 1))
        env.reset()
        assert env.step([0, 0])[1].tolist() == [1, 1]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("limit", "expected"), [(7, [3, 2, 2]), (2, [1, 1, 0])])
def test_an_episode_limit_gives_each_slot_its_own_share(mode, limit, expected):
    with MultiprocessingEnv(Toy, 3, 1, limit, mode) as env:
        env.set_attr("length", [9, 1, 2])
        for _ in range(2):
            env.reset()
            endings, total = np.zeros(3, int), 0
            while not env.masked.all():
                _, reward, ended, _, _ = env.step([0, 0, 0])
                endings, total = endings + ended, total + reward.sum()
                if mode == AutoresetMode.DISABLED and ended.any():
                    env.reset(options={"reset_mask": ended})
            assert (endings.tolist(), total) == (expected, np.dot(expected, [9, 1, 2]))


def test_calls_attributes_and_frames_reach_each_environment():
    with MultiprocessingEnv(lambda: gymnasium.make("simmaster/Recall-v0", render_mode="rgb_array"), 2, 1) as env:
        env.reset()
        env.set_attr("scale", lambda x: 2 * x)
        assert env.call("scale", x=4) == (8, 8)
        assert (env.render_mode, [frame.shape for frame in env.render()]) == ("rgb_array", [(48, 240, 3)] * 2)


def test_in_human_mode_only_the_first_is_shown():
    class Shown(Toy):
        render_mode, frames = "human", 0

        def render(self):
            self.frames += 1

    with MultiprocessingEnv(Shown, 3, 1) as env:
        env.render()
        assert env.get_attr("frames") == (1, 0, 0)


def test_mistakes_are_named_and_leave_it_usable():
    with MultiprocessingEnv(partial(Faulty, "raise", 99), 4, 2, autoreset_mode="Disabled") as env:
        with pytest.raises(ResetNeeded):
            env.step([0] * 4)
        env.reset()
        with pytest.raises(ValueError, match="got 3 actions for 4 environments"):
            env.step([0] * 3)
        for index in (4, -1):
            with pytest.raises(IndexError, match="0 to 3"):
                env.mask(index)
        env.set_attr("at", [99, 99, 1, 99])
        with pytest.raises(ValueError, match=r"(?s)^the gearbox jammed.*environment 2 .*toys\.py.*in misbehave"):
            env.step([0] * 4)
        assert env.reset()[0].tolist() == [[0]] * 4
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


def test_a_files_own_exception_comes_back_as_itself(tmp_path):
    (tmp_path / "sub").mkdir()
    source = "import toys\nclass Jam(KeyError): pass\nclass Env(toys.Toy):\n    def pay(self, action): raise Jam"
    (tmp_path / "sub" / "jamming.py").write_text(source)
    with MultiprocessingEnv("sub/jamming.py:Env") as env:
        env.reset()
        with pytest.raises(KeyError, match="environment 0") as error:
            env.step([0])
    assert type(error.value).__name__ == "Jam"


def test_a_worker_that_dies_or_cannot_build_is_named():
    with MultiprocessingEnv(partial(Faulty, "exit", 1), 2, 1) as env:
        env.reset()
        with pytest.raises(RuntimeError, match="environments 0 to 1 has ended: it exited with code 7"):
            env.step([0, 0])
    with pytest.raises(ValueError, match="gearbox"):
        MultiprocessingEnv(partial(Faulty, "raise", 0)).reset()
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        MultiprocessingEnv("CartPol-v1")


@pytest.mark.parametrize("forgotten", [False, True])
def test_every_environment_is_closed_and_no_process_is_left(tmp_path, forgotten):
    env = MultiprocessingEnv(partial(Parent, tmp_path), 3, 2)
    env.reset()
    if not forgotten:
        env.close()
    del env
    gc.collect()
    assert (len(list(tmp_path.glob("closed-*"))), psutil.Process().children()) == (3, [])
    assert (tmp_path / "torch-False").exists()


def test_a_first_reset_by_mask_and_each_mistake_go_as_in_gymnasiums_own():
    def outcome(env, act):
        try:
            return act(env)
        except Exception as error:
            return type(error).__name__

    def reset_with(mask):
        return lambda env: env.reset(seed=1, options={"reset_mask": mask})

    make = partial(gymnasium.make, "CartPole-v1")
    masks = np.ones(2, bool), [True, True], np.ones(2, int), np.ones(3, bool), np.ones(3), np.zeros(2, bool)
    acts = [*map(reset_with, masks), lambda env: env.step(np.array([0, 1])), lambda env: env.step(0)]
    acts += [lambda env: env.step(None), lambda env: env.reset(seed=[1]), lambda env: env.reset(seed=1.5)]
    acts += [lambda env: env.set_attr("x", [1]), lambda env: env.get_attr("missing"), lambda env: env.step([0] * 3)]
    with (
        MultiprocessingEnv(make, 2, 1, autoreset_mode="NextStep") as ours,
        closing(SyncVectorEnv([make] * 2)) as theirs,
    ):
        for number, act in enumerate(acts):
            found, expected = outcome(ours, act), outcome(theirs, act)
            if isinstance(expected, str) and expected == "AssertionError":  # Older Gymnasiums check with `assert`.
                assert found in ("AssertionError", "TypeError", "ValueError"), number
            else:
                assert data_equivalence(found, expected, exact=True), number
