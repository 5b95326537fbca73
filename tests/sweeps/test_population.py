import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import checkpoint, lines, run_toy, summary
from sweeping import QUICK

from simmaster import compare, sweep
from simmaster.rundir.sweep_file import Standing, SweepRecord, SweepRun
from simmaster.sweeps import population
from simmaster.sweeps.page import ancestry
from simmaster.sweeps.ranges import PopulationFile

LR = {"algorithm.lr": {"low": 1e-7, "high": 1e-2, "log": True, "whole": False}}


def test_a_member_goes_on_from_its_donors_weights_optimiser_and_normalisers(states):
    run_toy("Guess", 256, {"run.dir": "member"})
    run_toy("Guess", 1024, {"run.dir": "donor", "run.seed": 1}, wage=5)
    assert population.take_over(Path("member"), Path("donor"))
    assert all(checkpoint("member")[1][key] == checkpoint("donor")[1][key] for key in ("returns", "infos"))
    states.clear()
    run_toy("Guess", 512, {"run.dir": "member"})
    donated = {name.removeprefix("default/"): each for name, each in checkpoint("donor")[0].items()}
    assert {name for name, each in states[0].items() if not torch.equal(each, donated[name])} == {"updates", "steps"}
    assert 256 <= int(states[0]["steps"]) < 512 <= summary("member")["steps"] < 1024


def test_the_best_are_left_alone_the_worst_are_replaced_and_the_rest_mutate(monkeypatch):
    monkeypatch.setattr(population, "take_over", lambda member, donor: True)
    monkeypatch.setattr("simmaster.sweeps.ranges._RESAMPLE_CHANCE", 0)
    rates, scores = [1e-3, 1e-5, 1e-5, 1e-5, 1e-5], [9, 5, 4, None, None]
    ranked = [SweepRun(name=f"m{n}", settings={"algorithm.lr": rates[n]}, seed=n, score=scores[n]) for n in range(5)]
    standings = {each.name: Standing(steps=1, score=each.score, settings=each.settings) for each in ranked}
    population._select(Path(), ranked, standings, PopulationFile(ranges=LR), np.random.default_rng(0))
    assert [each.donor for each in standings.values()] == [None, None, None, "m0", "m0"]
    assert [each.settings["algorithm.lr"] for each in standings.values()] == rates
    factors = np.array([each.settings["algorithm.lr"] for each in ranked]) / [1e-3, 1e-5, 1e-5, 1e-3, 1e-3]
    assert factors[0] == 1
    assert all(1.19 < max(each, 1 / each) < 2.01 for each in factors[1:])


def test_a_lineage_follows_the_weights():
    donors = [{"a": None, "b": "a"}, {"a": "b", "b": None}, {"a": None, "b": None}]
    generations = [{k: Standing(steps=0, score=0, settings={}, donor=v) for k, v in each.items()} for each in donors]
    record = SweepRecord(kind="pbt", config="", definition={}, generations=generations)
    assert list(ancestry(record, "a")) == [(2, "a"), (1, "b"), (0, "a")]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_population_escapes_learning_rates_that_are_far_too_small():
    grid, ranges = {"algorithm.lr": [1e-7, 2e-7, 3e-7, 4e-7]}, LR | {"env.params.wage": [1, 2]}
    settings = {"run.steps": 10_000, "eval.episodes": 100}
    result = sweep(QUICK, settings, dir="out", grid=grid, pbt={"ranges": ranges, "every_steps": 1250})
    assert 0.9 < result["best"]["score"] <= 1  # Evaluations pay the config's own wage.
    generations = json.loads(Path("out/sweep.json").read_text())["generations"]
    assert [each["settings"]["algorithm.lr"] for each in generations[0].values()] == grid["algorithm.lr"]
    assert any(each["donor"] for generation in generations for each in generation.values())
    for name in generations[0]:
        rates = {line["steps"]: line["lr"] for line in lines(f"out/{name}", "metrics")}
        used = [rates[max(at for at in rates if at <= each[name]["steps"])] for each in generations]
        assert used == pytest.approx([each[name]["settings"]["algorithm.lr"] for each in generations])
    assert [each["name"] for each in compare("out")["groups"]] == list(generations[0])
    assert "The schedule behind the best member" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_every_member_trains_in_every_generation_though_a_batch_is_longer_than_one():
    settings = {"algorithm.segment_steps": 40, "run.steps": 1600}  # A batch has 320 steps.
    sweep(QUICK, settings, dir="out", pbt={"ranges": LR, "population": 2, "every_steps": 100})
    steps = [max(each.steps for each in members.values()) for members in SweepRecord.read(Path("out")).generations]
    unfinished = [each for each in steps if each < 1600]
    assert (unfinished == sorted({*unfinished}), len(unfinished) > 1, len(steps) < 8) == (True, True, True)


@pytest.mark.slow
def test_a_member_that_fails_in_the_last_generation_is_tried_again():
    Path("jam.py").write_text(
        "import os\n\ndef jam(run, metrics):\n    assert not (os.path.exists('jammed') and run.config['run']['seed'])"
    )
    Path("jammed").touch()
    settings, how = {"run.callbacks": ["jam.py:jam"]}, {"ranges": LR, "population": 2, "every_steps": 10**6}
    assert [run["status"] for run in sweep(QUICK, settings, dir="out", pbt=how)["runs"]] == ["finished", "failed"]
    Path("jammed").unlink()
    assert [run["status"] for run in sweep(QUICK, settings, dir="out", pbt=how)["runs"]] == ["finished", "finished"]
