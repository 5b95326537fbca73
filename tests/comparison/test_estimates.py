import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from simmaster.comparison.estimates import interquartile_mean, mean_of, probability_of_improvement

scores = st.lists(st.integers(-5, 5), min_size=2, max_size=7).map(lambda each: np.array(each, float))
DRAWS = {
    "normal": (lambda rng, size: rng.normal(100, 30, size), 100),
    "success rates": (lambda rng, size: rng.binomial(50, rng.beta(6, 4, size)) / 50, 0.6),
}


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_an_interval_covers_the_true_mean_95_times_in_100(seeds, kind):
    draw, truth = DRAWS[kind]
    intervals = [mean_of(each) for each in draw(np.random.default_rng(0), (2000, seeds))]
    assert 0.92 <= np.mean([each.low <= truth <= each.high for each in intervals]) <= 0.98


def test_too_few_runs_give_no_interval():
    assert (mean_of([]), mean_of([3]), mean_of([3, 3])) == ((None, None, None), (3, None, None), (3, 3, 3))
    assert interquartile_mean([np.ones(1), np.ones(4)]) == (1, None, None)


@settings(max_examples=30)
@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=3))
def test_the_estimates_over_tasks_are_scipys(tasks):
    ours, theirs = zip(*tasks, strict=True)
    assert interquartile_mean(ours).value == pytest.approx(stats.trim_mean(np.concatenate(ours), 0.25))
    wins = [stats.mannwhitneyu(a, b).statistic / (len(a) * len(b)) for a, b in tasks]
    assert probability_of_improvement(ours, theirs).value == pytest.approx(np.mean(wins))


def test_runs_are_redrawn_within_their_own_task():
    assert interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)
    value, low, high = interquartile_mean([np.arange(8.0), np.arange(8.0)])
    assert 1 < low < value == 3.5 < high < 6
