import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_toy
from toys import Toy

from simmaster import RunError
from simmaster.report.chart import line_chart
from simmaster.report.page import _scores_and_losses

HOSTILE = '<img src=x onerror="go()">'


class Page(HTMLParser):
    def __init__(self, run_dir):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(Path(run_dir, "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_the_run_needs_nothing_else_and_keeps_users_text_as_text():
    page = Page(run_toy(lambda note: Toy(info=lambda: {HOSTILE: 1}), 600, note=HOSTILE + "!")["run_dir"])
    for shown in ("finished", "return_meanlast 3", "value_loss", "steps_per_second", "The bottleneck was the", "gamma"):
        assert shown in page.text
    assert f"info/{HOSTILE}" in page.text
    assert page.tags.count("svg") >= 10
    assert not {"img", "script", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_a_run_that_fails_at_once_has_a_page_with_the_cause():
    with pytest.raises(RunError):
        run_toy("Faulty", 100, {"run.dir": "out"}, fault="raise", at=2)
    assert "the gearbox jammed" in Page("out").text


@given(st.lists(st.floats(-1e38, 1e38), min_size=1, max_size=5), st.booleans())
def test_any_numbers_are_drawn_inside_the_chart(values, from_zero):
    svg = line_chart({"x": np.array(list(enumerate(values)))}, 300, 200, from_zero)
    points = np.array(re.findall(r"([-\d.]+) ([-\d.]+)", re.search(r'class="line.*? d="(.*?)"', svg)[1]), float)
    assert len(points) == len(values)
    assert ((points >= 0) & (points <= [300, 200])).all()


def test_a_number_too_large_to_draw_does_not_fail_the_run():
    summary = run_toy("Toy", 100, {"run.callbacks": [lambda run, metrics: run.log({"best": sys.float_info.max})]})
    assert "value_loss" in Page(summary["run_dir"]).text


def test_each_series_has_one_place_on_the_page():
    scores = ["unperturbed_return", "eval/return_mean", "policies/a/return_mean", "policies/a/info/won"]
    losses = ["mine", "policies/a/entropy"]
    assert _scores_and_losses(["return_mean", "info/won", "entropy", "policies/a/steps", *scores, *losses]) == (
        scores,
        losses,
    )
