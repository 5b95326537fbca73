from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sweeping import QUICK

from simmaster import ConfigError, sweep
from simmaster.config.loading import eval_env, read_draft
from simmaster.sweeps.ranges import Range, SearchFile, read_ranges
from simmaster.sweeps.scoring import with_fair_scores

LR = {"algorithm.lr": {"low": 1e-5, "high": 1e-2}}


def test_scales_and_whole_numbers_follow_from_the_keys():
    Path("ranges.yaml").write_text("""
ranges:
  algorithm:
    lr: {low: 1e-5, high: 1e-2}
    epochs: {low: 1, high: 8}
    gae_lambda: {low: 0, high: 1}
  env.kwargs.size: {low: 3, high: 9}
  env.kwargs.noise: {low: 0, high: 1}
  policy.network_kwargs.hidden: [[8], [8, 8]]
""")
    ranges = read_ranges("ranges.yaml", SearchFile).fitted_to(read_draft(QUICK)).ranges
    assert [key for key, each in ranges.items() if each.log] == ["algorithm.lr"]
    assert [key for key, each in ranges.items() if each.whole] == ["algorithm.epochs", "env.kwargs.size"]
    assert ranges["policy.network_kwargs.hidden"].extremes == [[8], [8, 8]]


@given(st.integers(1, 50), st.integers(1, 10**6), st.booleans(), st.booleans(), st.integers(0, 99))
def test_draws_and_mutations_stay_in_range_and_move(low, width, log, whole, seed):
    allowed, rng = Range(low=low, high=low + width, log=log, whole=whole), np.random.default_rng(seed)
    values = [allowed.draw(rng)]
    for _ in range(40):
        values.append(allowed.mutate(values[-1], rng))
    assert all(low <= each <= low + width and type(each) is (int if whole else float) for each in values)
    assert len({*values}) > 1


def test_a_narrow_range_keeps_its_detail_and_a_whole_one_its_bounds():
    rng = np.random.default_rng(0)
    narrow, whole = (
        Range(low=0.9999, high=0.99999, log=False, whole=False),
        Range(low=0.5, high=3.5, whole=True, log=False),
    )
    assert len({narrow.draw(rng) for _ in range(50)}) > 45
    assert {whole.mutate(whole.draw(rng), rng) for _ in range(50)} == {1, 2, 3}


@pytest.mark.parametrize(
    ("kind", "file", "message"),
    [
        ("search", LR, "needs a section such as"),
        ("search", {"ranges": LR, "trails": 3}, "Did you mean 'trials'"),
        ("search", {"ranges": {"algorithm.lr": 0.1}}, "must be a list of choices"),
        ("search", {"ranges": {"algorithm.lr": {"low": 1}}}, "needs either a low and a high"),
        ("search", {"ranges": {"algorithm.lr": {"low": 2, "high": 1}}}, "below its high"),
        ("search", {"ranges": {"algorithm.lr": {"low": 0, "high": 1, "log": True}}}, "a low above 0"),
        ("search", {"ranges": {"algorithm.gae_lambda": {"low": 0.5, "high": 2}}}, "the ranges: algorithm.gae_lambda"),
        ("search", {"ranges": {"run.seed": [1, 2]}}, "the sweep sets it"),
        ("search", {"ranges": {"env.kwargs.api_key": ["hunter22", "other"]}}, "holds a secret"),
        ("search", {"ranges": {"env.kwargs.size": {"low": 1.2, "high": 1.8, "whole": True}}}, "no whole number"),
        ("search", "absent.yaml", "cannot read absent.yaml"),
        ("pbt", {"ranges": {"algorithm.gamma": [0.9, 0.99]}}, "cannot change during a run"),
        ("pbt", {"ranges": LR, "population": 1}, "population"),
    ],
)
def test_a_mistake_in_the_file_is_named(kind, file, message):
    with pytest.raises(ConfigError, match=message):
        sweep(QUICK, dir="out", **{kind: file})
    assert not Path("out").exists()


@pytest.mark.parametrize(("params", "evaluated"), [({}, {}), ({"wage": 1, "level": 2}, {"wage": 1, "level": 2})])
def test_runs_that_train_on_different_params_are_scored_on_the_same_ones(params, evaluated):
    file = read_ranges({"ranges": {"env.params.wage": [1, 100]}}, SearchFile)
    base, metric = with_fair_scores(read_draft(QUICK | {"env.params": params}), file)
    assert (metric, eval_env(base.validated({"env.params.wage": 100})).params) == ("eval/return_mean", evaluated)
