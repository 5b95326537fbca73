from pathlib import Path

import optuna
import pytest
from support import summary
from sweeping import QUICK

from simmaster import ConfigError, compare, sweep
from simmaster.config.loading import load_config

pytestmark = pytest.mark.slow
POOR = {"algorithm.lr": 1e-7, "run.steps": 6000}
RANGES = {"algorithm.lr": {"low": 1e-8, "high": 1e-2}, "policy.network_kwargs.hidden": [[16], [16, 16]]}


def test_a_search_finds_better_settings_and_confirms_them_on_fresh_seeds():
    arguments = {"dir": "out?", "search": {"ranges": RANGES, "trials": 10}, "seeds": 3}
    result = sweep(QUICK, POOR, **arguments)
    trials, fresh = ([run for run in result["runs"] if run["is_trial"] == flag] for flag in (True, False))
    assert not {run["seed"] for run in trials} & {run["seed"] for run in fresh}
    start, best = compare("out?")["groups"]
    assert (start["name"], best["name"], best["runs"], best["mean"] > 0.9 > start["high"]) == ("start", "best", 3, True)
    assert compare(Path("out?").iterdir()) == compare("out?")
    assert load_config("out?/best.yaml").algorithm.lr == result["best"]["settings"]["algorithm.lr"]
    assert "<h2>Trials</h2>" in Path("out?/report.html").read_text()
    assert sweep(QUICK, POOR, **arguments) == result
    Path("out?").rename("out")
    assert optuna.load_study(study_name=None, storage="sqlite:///out/study.db").best_value == result["best"]["score"]


def test_a_trial_that_falls_behind_is_pruned():
    Path("ranked.py").write_text("def note(run, metrics):\n    run.log({'cost': run.config['run']['seed']})")
    settings = {"run.callbacks": ["ranked.py:note"], "run.steps": 60_000}
    search = {"ranges": RANGES, "trials": 6, "metric": "cost", "direction": "minimize"}
    result = sweep(QUICK, settings, dir="out", search=search, seeds=1, jobs=2)
    assert [run["status"] for run in result["runs"][:6:5]] == ["finished", "pruned"]
    assert (result["best"]["name"], summary("out/trial-005")["steps"] < 60_000) == ("trial-000", True)


def test_a_metric_that_is_never_logged_can_be_corrected():
    search = {"ranges": RANGES, "trials": 2}
    with pytest.raises(ConfigError, match="Did you mean 'info/success'"):
        sweep(QUICK, dir="out", search=search | {"metric": "info/sucess"}, seeds=1)
    assert sweep(QUICK, dir="out", search=search | {"metric": "info/success"}, seeds=1)["best"]["score"] > 0
