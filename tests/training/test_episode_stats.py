import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from simmaster.training.episode_stats import CountedEpisode, EpisodeStats, StartOrder


@given(st.lists(st.integers(0, 4), max_size=19))
def test_episodes_count_once_each_in_the_order_in_which_they_began(endings):
    order, playing, counted = StartOrder(), dict(enumerate(range(5))), []
    order.begin(playing)
    for successor, environment in enumerate(endings, 5):
        counted += order.end(environment, [playing[environment]])
        playing[environment] = successor
        assert counted == list(range(min(playing.values())))
    assert sorted(counted + order.forget(playing)) == sorted(set(range(5 + len(endings))) - set(playing.values()))


@pytest.mark.parametrize("chance", [0.2, 0.7, 0.9])
def test_no_window_favours_successes_that_are_a_hundred_times_shorter(chance):
    rng, order, counted = np.random.default_rng(0), StartOrder(), []
    order.begin(range(500))
    lengths = np.where(rng.random(500) < chance, 1, 100)
    ends = lengths.copy()
    for time in range(1, 250):
        for row in np.flatnonzero(ends == time).tolist():
            counted += order.end(row, [lengths[row] == 1])
            lengths[row] = 1 if rng.random() < chance else 100
            ends[row] += lengths[row]
        assert len(counted) < 400 or np.mean(counted[-400:]) == pytest.approx(chance, abs=0.07)
    assert len(counted) > 400


def test_an_episode_that_does_not_end_holds_the_others_back_only_for_a_while_and_still_counts():
    order = StartOrder()
    order.begin(range(8))
    counted = [each for number in range(200) for each in order.end(1 + number % 7, [number])]
    assert (len(counted), order.end(0, ["late"])) == (200, ["late"])


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=12))
def test_a_windows_mean_keeps_no_rounding_from_the_returns_that_have_left_it(scores):
    stats = EpisodeStats(["default"], 3)
    stats.count([CountedEpisode("default", score, {}) for score in scores])
    assert stats.mean("default") == math.fsum(scores[-3:]) / len(scores[-3:])


def test_a_game_of_several_agents_counts_when_the_last_has_ended():
    order = StartOrder(ends_per_game=2)
    order.begin([0])
    assert (order.end(0, ["early"]), order.end(0, ["late"])) == ([], ["early", "late"])
