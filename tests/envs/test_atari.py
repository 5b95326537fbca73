"""Our Atari preprocessing, in a group and one game at a time."""

from copy import deepcopy

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from support import group_of, step

from simmaster import ConfigError, train
from simmaster.envs.atari.environments import AtariGame
from simmaster.envs.atari.frames import Frames
from simmaster.spaces.leaves import ROOT
from simmaster.wire.messages import TERMINATED, TRUNCATED

UNCHANGED = {"id": gymnasium.Wrapper}


def play(group, steps):
    actions = np.random.default_rng(0).integers(4, size=steps)
    return [deepcopy(group.reset()), *(step(group, action) for action in actions)]


@pytest.mark.parametrize(("game", "size", "skip"), [("pong", 84, 4), ("breakout", 42, 3), ("space_invaders", 64, 1)])
def test_a_game_shows_what_the_vector_environment_of_ale_py_does(game, size, skip):
    atari = {"size": size, "frame_skip": skip, "noop_max": 0, "sticky_actions": 0}
    with group_of(f"ALE/{game.title().replace('_', '')}-v5", env={"atari": atari}) as group:
        ours = play(group, 150)
    settings = {"img_height": size, "img_width": size, "frameskip": skip, "maxpool": skip > 1, "noop_max": 0}
    theirs = AtariVectorEnv(game, 1, **settings, reward_clipping=False)
    theirs.reset(seed=0)
    for each, action in zip(ours[1:], np.random.default_rng(0).integers(4, size=(150, 1)), strict=True):
        frames, reward, *_ = theirs.step(action)
        assert each.rows.reward == reward
        np.testing.assert_allclose(each.rows.observation[ROOT].astype(int), np.moveaxis(frames, 1, 3), atol=1)


def test_wrapped_games_are_those_of_a_group_through_lost_lives_and_time_limits():
    def played(**env):
        env |= {"kwargs": {"max_num_frames_per_episode": 301}}
        with group_of("ALE/Breakout-v5", (0, 1), env=env, life_loss=True) as group:
            return [
                [each.rows.flags, each.rows.reward, each.rows.observation, each.rows.final_observation]
                for each in play(group, 170)
            ]

    together = played()
    assert {TERMINATED, TRUNCATED} <= {flags[0] & (TERMINATED | TRUNCATED) for flags, *_ in together}
    np.testing.assert_equal(played(wrappers=[UNCHANGED]), together)


def test_a_cartridge_is_loaded_once_and_its_seed_can_be_played_again(monkeypatch):
    loads, load = [], AtariGame.load_game
    monkeypatch.setattr(AtariGame, "load_game", lambda game: loads.append(game) or load(game))
    with group_of("ALE/Pong-v5") as group:
        first = [vars(each.rows) for each in play(group, 40)]
        assert len(loads) == 1
        np.testing.assert_equal([vars(each.rows) for each in play(group, 40)], first)


@pytest.mark.parametrize(("height", "size"), [(210, 84), (250, 42), (214, 7), (210, 1), (210, 240)])
def test_a_frame_holds_the_means_of_the_screen_whichever_parts_have_changed(height, size):
    frames, rng = Frames(2, (height, 160), size, 2), np.random.default_rng(0)
    for changes in (50_000, 3, 0, 1):
        frames.screens.put(rng.integers(frames.screens.size, size=changes), rng.integers(256, size=changes))
        before = frames.stacks[..., 1].copy()
        frames.push()
        lines = frames.screens.repeat(size, 1).reshape(2, size, height, 160).mean(2)
        means = lines.repeat(size, 2).reshape(2, size, size, 160).mean(3)
        assert abs(frames.stacks[..., 1] - means).max() < 0.501
        np.testing.assert_array_equal(frames.stacks[..., 0], before)


def test_atari_takes_a_mode_and_a_difficulty():
    with group_of("ALE/Breakout-v5", env={"kwargs": {"difficulty": 1}}) as hard, group_of("ALE/Breakout-v5") as easy:
        paddles = [g.reset() and (step(g).rows.observation[ROOT][0, 76, 5:-5, -1] > 50).sum() for g in (hard, easy)]
    assert 0 < paddles[0] < paddles[1]


def test_a_mode_that_the_game_lacks_is_refused():
    with pytest.raises(ConfigError, match="game mode"):
        train("atari.yaml", {"env.kwargs.mode": 99, "simulators.processes": 0})
