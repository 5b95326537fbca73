"""Run folders of every released format, as they were written. They are never edited or made anew."""

import shutil
from pathlib import Path

import pytest
from support import checkpoint, lines, summary

from simmaster import compare, evaluate, load_policy, train

LOGS = ("metrics", "episodes", "eval", "restarts")
VALUES = {1: (87.6208, 42.8359), 2: (65.7909, 51.0087)}
"""What the latest and the best weights made of a cart at rest, when they were written."""


@pytest.fixture(params=list(VALUES))
def version(request):
    shutil.copytree(Path(__file__).with_name(str(request.param)), "old")
    return request.param


def test_its_policies_load_play_and_compare(version):
    values = tuple(load_policy("old", best=best).value([0, 0, 0, 0]) for best in (False, True))
    assert values == pytest.approx(VALUES[version], abs=1e-3)
    assert evaluate("old", episodes=10)["return_mean"] > 60
    [group] = compare("old", "curve.csv")["groups"]
    assert group["mean"] == summary("old")["return_mean"]


@pytest.mark.usefixtures("version")
def test_it_resumes_whole(states, caplog):
    before, logs, (tensors, facts) = summary("old"), {log: lines("old", log) for log in LOGS}, checkpoint("old")
    result = train("old/config.yaml", {"run.dir": "old", "run.steps": before["steps"] + 200, "simulators.processes": 0})
    assert [key for key, tensor in tensors.items() if not tensor.equal(states[0][key.removeprefix("default/")])] == []
    assert (result["updates"], result["restarts"]) == (before["updates"] + len(states), before["restarts"])
    assert {log: lines("old", log)[: len(logs[log])] for log in LOGS} == logs
    assert checkpoint("old")[1]["best_return_mean"] >= facts["best_return_mean"]
    assert caplog.text == ""


@pytest.mark.usefixtures("version")
def test_it_resumes_as_a_deterministic_run_from_new_episodes():
    changes = {"run.steps": summary("old")["steps"] + 200, "run.deterministic": True, "simulators.processes": 0}
    result = train("old/config.yaml", {"run.dir": "old", **changes})
    assert (result["status"], result["exact"], "no episodes under way" in result["why_inexact"]) == (
        "finished",
        False,
        True,
    )
