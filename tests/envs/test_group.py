import numpy as np
import pytest
from games import Shifts
from support import group_of, step
from toys import Toy, toy

from simmaster.config.loading import load_config
from simmaster.envs.atari.environments import atari_games
from simmaster.envs.group import ScoredEpisode
from simmaster.envs.lookup import look_up
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import FatalError, SimmasterError
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.wire.messages import FIRST, TERMINATED, TRUNCATED


def test_an_ending_carries_the_final_observation_and_the_next_first():
    with group_of(toy("Toy")) as group:
        assert group.reset().rows.flags == FIRST
        assert [step(group).rows.flags[0] for _ in range(2)] == [0, 0]
        last = step(group)
    assert last.rows.flags == FIRST | TERMINATED
    assert (last.rows.final_observation[ROOT].item(), last.rows.observation[ROOT].item()) == (3, 0)
    assert last.episodes == [ScoredEpisode(0, 3.0, 3, {})]


def test_a_lost_life_ends_learning_but_not_the_game():
    with group_of(toy("Lives"), clip_rewards=True, life_loss=True) as group:
        group.reset()
        steps = [step(group) for _ in range(30)]
    assert [t for t, each in enumerate(steps, 1) if each.rows.flags[0] & TERMINATED] == [5, 10, 15, 20, 25, 30]
    assert {each.rows.reward[0] for each in steps} == {1.0}
    assert [ended[:4] for each in steps for ended in each.episodes] == [(0, 150.0, 15, {"lives": 0})] * 2


@pytest.mark.parametrize("use_global", [False, True])
def test_seeds_follow_the_environment_and_incarnation_but_not_the_grouping(use_global):
    def firsts(numbers, incarnation=0):
        with group_of(toy("RandomStart"), numbers, incarnation, {"kwargs": {"use_global": use_global}}) as group:
            return group.reset().rows.observation[ROOT].ravel().tolist()

    assert firsts([0, 1, 2]) == firsts([0]) + firsts([1, 2])
    assert len({*firsts([0, 1, 2]), *firsts([0, 1, 2], incarnation=1)}) == 6


def test_an_info_without_lives_loses_none():
    class Terse(Toy):
        def info(self):
            return {"other": 1} if self.t else {"lives": 3}

    with group_of(Terse, life_loss=True) as group:
        group.reset()
        assert step(group).rows.flags == 0


def test_numpy_results_and_any_info_are_taken():
    class Odd(Toy):
        def step(self, action):
            return np.float64([2]), np.float32([0.5]), np.bool_(True), 0, {0: (1, 2), "lives": object()}

    with group_of(Odd) as group:
        group.reset()
        rows, episodes = step(group)
    assert (rows.reward[0], rows.flags[0], episodes) == (0.5, FIRST | TERMINATED, [ScoredEpisode(0, 0.5, 1, {})])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros(1), 0.0, False), "Gymnasium's step returns"),
        ((np.zeros(2), 0.0, False, False, {}), r"has shape \(2,\), but its space needs \(1,\)"),
        ((np.zeros(1), None, False, False, {}), "the reward is None"),
        ((np.zeros(1), np.nan, False, False, {}), "the reward is not finite"),
        ((np.full(1, np.inf), 0.0, False, True, {}), r"observation\[0\] is not finite"),
    ],
)
def test_a_bad_result_names_the_environment_step_and_field(result, message):
    with group_of(type("Bad", (Toy,), {"step": lambda self, action: result}), numbers=[9]) as group:
        group.reset()
        with pytest.raises(SimmasterError, match=f"environment 9 .*at its step 1: .*{message}"):
            step(group)


def test_breakout_loses_five_lives_in_one_game():
    with group_of("ALE/Breakout-v5", env={"atari": {"size": 42}}, clip_rewards=True, life_loss=True) as group:
        frames = group.reset().rows.observation[ROOT]
        assert (frames.shape, frames.dtype, frames.flags.c_contiguous) == ((1, 42, 42, 4), np.uint8, True)
        steps = [step(group, action=1)]
        while not steps[-1].episodes:
            steps.append(step(group, action=1))
    assert sum(bool(each.rows.flags[0] & TERMINATED) for each in steps) == 5
    assert steps[-1].episodes[0].length == len(steps)
    before, after = (each.rows.observation[ROOT] for each in steps[5:7])
    np.testing.assert_array_equal(before[..., 1:], after[..., :-1])


def test_atari_scores_are_raw_and_its_time_limit_shows_the_final_frames():
    env = {"kwargs": {"max_num_frames_per_episode": 600}, "atari": {"noop_max": 0, "sticky_actions": 0}}
    with group_of("ALE/SpaceInvaders-v5", env=env, clip_rewards=True) as g:
        g.reset()
        *_, before, last = steps = [step(g, action=1) for _ in range(150)]
    assert last.rows.flags == FIRST | TRUNCATED
    assert last.episodes[0].score >= 5 * sum(each.rows.reward[0] for each in steps) > 0
    np.testing.assert_array_equal(before.rows.observation[ROOT][..., 1:], last.rows.final_observation[ROOT][..., :-1])


@pytest.mark.parametrize(
    ("env_id", "setting", "chance"), [("ALE/Pong-v5", None, 0.25), ("Pong-v4", None, 0), ("ALE/Pong-v5", 0, 0)]
)
def test_sticky_actions_follow_the_id_unless_set(env_id, setting, chance):
    atari = load_config({"env.id": env_id, "env.atari.sticky_actions": setting}).env.atari
    assert atari_games(look_up(env_id, ""), {}, atari).options["repeat_action_probability"] == chance


@pytest.mark.parametrize(
    ("patterns", "message"), [({"a": ["A"]}, "no pattern matches the agent 'B'"), ({}, "'B' has the spaces")]
)
def test_a_late_agent_that_no_policy_can_play_is_fatal(patterns, message):
    env = Shifts({"A": (0, 3), "B": (1, 3)}, {"B": 2})
    mapping = PolicyMapping({"a": Spaces(env.observation_space("A"), env.action_space("A"))}, patterns=patterns)
    with group_of(lambda: env, mapping=mapping) as group:
        group.reset()
        with pytest.raises(FatalError, match=message):
            group.step({"a": {ROOT: np.zeros(1, np.int64)}})
