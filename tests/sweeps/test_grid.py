import json
import os
import random
import shutil
import time
from pathlib import Path

import psutil
import pytest
from hosts import started
from hypothesis import given
from hypothesis import strategies as st
from support import alive, checkpoint, command, lines, summary, wait_for
from sweeping import ARGUMENTS, QUICK, statuses

from simmaster import ConfigError, compare, sweep
from simmaster.config.loading import read_draft
from simmaster.rundir.provenance import code_digests
from simmaster.rundir.sweep_file import SweepRecord, SweepRun
from simmaster.sweeps.carrying_on import carried_on, warn_of_kept_runs
from simmaster.sweeps.display import SweepLines
from simmaster.sweeps.grid import folder_name, parse_grid
from simmaster.sweeps.jobs import Demand, Ending, ThisMachine, dry_run
from simmaster.sweeps.runner import Runner, Task
from simmaster.sweeps.sweep import _plan


def test_a_failed_run_stops_no_other_and_is_never_hidden():
    grid = ["--grid", "env.kwargs.jam_at=[null, 3]"]
    result = command("sweep", "--dir", "out", *grid, *ARGUMENTS, "env.kwargs.token=hunter22")
    assert (result.returncode, statuses()) == (1, ["finished", "failed"])
    assert "1 run failed" in result.stderr
    assert "2-jam_at=3-seed=0  failed" in result.stdout
    found = compare("out", metric="info/success")
    assert [(each["name"], each["runs"]) for each in found["groups"]] == [
        ("env.kwargs.jam_at=null", 1),
        ("env.kwargs.jam_at=3", 0),
    ]
    assert found["groups"][0]["mean"] == lines("out/1-jam_at=null-seed=0", "metrics")[-1]["info/success"]
    assert "jammed" in found["notes"][0]
    assert compare(Path("out").glob("*"), metric="info/success")["notes"] == found["notes"]
    page = Path("out/report.html").read_text()
    assert all(text in page for text in ("the &lt;gearbox&gt; jammed", "Final info/success"))
    assert [path for path in Path("out").rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()] == []

    assert "<dt>Success</dt>" in Path("out/1-jam_at=null-seed=0/report.html").read_text()
    shutil.copytree("out/1-jam_at=null-seed=0", "original")
    shutil.copytree("original", "backup")
    found = compare(["original", "backup"])
    assert (found["groups"][0]["runs"], found["notes"]) == (1, ["backup is a copy of original, so it is left out."])

    same = {"dir": "out", "grid": {"env.kwargs.jam_at": [None, 3]}}
    for changes, arguments, message in [
        ({"run.steps": 2048}, {}, "run.steps from 1024 to 2048"),
        ({}, {"grid": {"env.kwargs.jam_at": [None, 4]}}, r"jam_at from \[None, 3\] to \[None, 4\]"),
        ({}, {"grid": None, "pbt": {"ranges": {"algorithm.epochs": [1, 2]}}}, "from grid to pbt"),
    ]:
        with pytest.raises(ConfigError, match=f"holds a different sweep.*{message}"):
            sweep(QUICK, changes | {"env.kwargs.token": "hunter33"}, **same | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"algorithm.lr": [1e-3, -1]}}, "--grid: algorithm.lr must be"),
        ({"grid": {"algorithm.learning_rate": [1]}}, "Did you mean 'algorithm.lr'"),
        ({"grid": {"algorithm.lr": 1e-3}}, "must be a list"),
        ({"grid": {"algorithm.lr": []}}, "has no values"),
        ({"grid": {"algorithm.lr": [1, 1]}}, "a value twice"),
        ({"grid": {"run.dir": ["a", "b"]}}, "Leave out run.dir"),
        ({"grid": {"run.seed": [1, 2]}, "seeds": 2}, "not both"),
        ({"grid": {"algorithm.lr": [1]}, "overrides": {"algorithm": {"lr": 2}}}, "both in the grid and an override"),
        ({"grid": {"env.kwargs.wage": [1, 2], "env.kwargs": [{}]}}, "put the grid's env.kwargs before env.kwargs.wage"),
        ({"seeds": 0}, "whole numbers from 1"),
        ({"seeds": 10**6}, "may have 10,000"),
        ({"dir": "."}, "holds mine.txt but no sweep"),
        (
            {"grid": {"algorithm.name": ["sac"]}, "config": {"env.id": "CartPole-v1"}},
            "with algorithm.name=sac: .*needs",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, message):
    Path("mine.txt").touch()
    with pytest.raises(ConfigError, match=message):
        sweep(**{"config": QUICK, "dir": "out"} | arguments)
    assert [path.name for path in Path().iterdir()] == ["mine.txt"]


def test_a_grid_may_gain_values_that_leave_its_runs_names_alone():
    def planned(wages, epochs):
        grid = {"env.kwargs.wage": wages, "algorithm.epochs": epochs}
        return _plan(QUICK, {}, grid, 2, None, None, False).record

    (first := planned([1, 2], [1, 2])).runs[0].status = "finished"
    first.write(Path())
    grown = carried_on(Path(), wanted := planned([1, 2, 3], [1, 2]))
    assert (grown.runs[:8], grown.definition) == (first.runs, wanted.definition)
    assert {run.name for run in grown.runs} == {run.name for run in wanted.runs}
    for wages, epochs in ([1], [1, 2]), ([3, 1, 2], [1, 2]), ([1, 2], [1, 2, 3]):
        with pytest.raises(ConfigError, match="holds a different sweep"):
            carried_on(Path(), planned(wages, epochs))


def test_a_grid_in_another_order_is_refused_even_if_its_folders_are_named_alike():
    def planned(*keys):
        return _plan(QUICK, {}, {key: [1, 2] for key in keys}, None, None, None, False).record

    keys = ["env.kwargs.wage", "env.params.wage"]
    planned(*keys).write(Path())
    assert carried_on(Path(), planned(*keys)) == planned(*keys)
    swapped = planned(*reversed(keys))
    for run, other in zip(swapped.runs, planned(*keys).runs, strict=True):
        assert run.name == other.name
    with pytest.raises(ConfigError, match="another order"):
        carried_on(Path(), swapped)


@pytest.mark.slow
def test_finished_runs_of_other_code_and_a_misspelt_score_are_warned_of(caplog):
    Path("note.py").write_text("def note(run, metrics):\n    pass\n")
    settings = {"run.callbacks": ["note.py:note", lambda run, metrics: None], "eval.best_by": "info/sucess"}
    sweep(QUICK, settings, dir="out")
    assert ("Did you mean 'eval/info/success'" in caplog.text, "keeps" in caplog.text) == (True, False)
    Path("note.py").write_text("def note(run, metrics):\n    return None\n")
    sweep(QUICK, settings, dir="out")
    assert "note.py has changed since, and a change to the Python object at run.callbacks" in caplog.text


def test_variants_whose_files_share_a_name_are_warned_of_only_once_one_has_changed(caplog, monkeypatch):
    variants = {}
    for name in ("first", "second"):
        Path(name).mkdir()
        Path(name, "env.py").write_text(f"# The {name} version.")
        variants[name] = read_draft({"env.id": f"{name}/env.py:Env"})
    recorded = {name: {"code": code_digests(each.tree)} for name, each in variants.items()}
    monkeypatch.setattr("simmaster.sweeps.carrying_on.newest_provenance", lambda run: recorded[run.name])
    runs = [SweepRun(name=name, settings={}, seed=0, status="finished") for name in variants]
    record = SweepRecord(kind="grid", config="", definition={}, runs=runs)
    warn_of_kept_runs(Path(), record, variants.values())
    assert caplog.text == ""
    Path("first/env.py").write_text("# A third version.")
    warn_of_kept_runs(Path(), record, variants.values())
    assert "env.py has changed since" in caplog.text


def test_a_grid_is_read_as_people_type_it():
    typed = [
        "algorithm.lr = 1e-4,1e-3",
        "env.id=[ALE/Pong-v5, my.py:Env]",
        "policy.network_kwargs.hidden=[[8], [8, 8]]",
    ]
    assert list(parse_grid(typed).values()) == [[1e-4, 1e-3], ["ALE/Pong-v5", "my.py:Env"], [[8], [8, 8]]]


@given(st.text(), st.text(max_size=300))
def test_any_value_gives_one_harmless_folder_name(key, value):
    name = folder_name(7, {f"env.kwargs.x{key}": value, "env.kwargs.api_key": "hunter22"}, 0)
    assert (name[:2], Path(name).name, len(name) < 100, "hunter22" in name) == ("7-", name, True, False)
    assert not {*name} & {*" $`'\"\\;&|<>*?\n\x1b"}


class Pretend(ThisMachine):
    """A machine whose jobs end at once. It notes what each run was given, and how many ran together."""

    def __init__(self, cores, ram, gpus):
        self.cores, self.ram, self.gpus, self.gpus_seen = cores, ram, 0, gpus
        self.given, self.running, self.most = [], 0, 0

    def start(self, name, call, demand):
        if call.func is not dry_run:
            self.given.append((call.args[0]["run"].get("cores"), call.args[0]["run"].get("device")))
            self.most = max(self.most, self.running + 1)
        self.running += 1
        return self

    def poll(self):
        return Ending(Demand(ram=10, gpus_seen=self.gpus_seen))

    def kill(self):
        self.running -= 1


@pytest.mark.parametrize(
    ("machine", "overrides", "jobs", "at_once", "shares"),
    [
        ((16, 1000, 0), {}, None, 4, {(4, None)}),
        ((2, 1000, 0), {}, None, 2, {(1, None)}),
        ((2, 1000, 0), {}, 3, 3, {(1, None)}),
        ((16, 1000, 0), {"run.cores": 6}, None, 2, {(6, None)}),
        ((16, 25, 0), {}, 4, 2, {(8, None)}),
        ((16, 1000, 2), {}, None, 2, {(8, "cuda:0"), (8, "cuda:1")}),
        ((16, 1000, 2), {}, 4, 4, {(4, "cuda:0"), (4, "cuda:1")}),
        ((16, 1000, 0), {"simulators.listen": "tcp://127.0.0.1:5555"}, None, 1, {(16, None)}),
    ],
)
def test_the_machine_is_shared_out(machine, overrides, jobs, at_once, shares):
    runs = [SweepRun(name=str(seed), settings={}, seed=seed) for seed in range(4)]
    record, place = SweepRecord(kind="grid", config="", definition={}, runs=runs), Pretend(*machine)
    base = read_draft({"env.id": "A-v0"}).changed(overrides)
    runner = Runner(base, Path.cwd(), record, place, jobs, SweepLines(Path.cwd(), record, False), lambda: None)
    runner.prepare([{}], len(runs))
    runner.train(Task(run, {}) for run in runs)
    assert (place.most, {*place.given}) == (at_once, shares)


@pytest.mark.slow
def test_runs_get_a_core_each_and_more_seeds_can_be_added():
    Path("where.py").write_text(
        "import os\n\ndef note(run, metrics):\n    run.log({'cores': sorted(os.sched_getaffinity(0))})"
    )
    settings = {"run.callbacks": ["where.py:note"], "run.cores": 1, "run.seconds": 3, "run.steps": 10**9}
    first, second = (Path(run["dir"]) for run in sweep(QUICK, settings, dir="out", seeds=2)["runs"])
    cores = {core for run in (first, second) for core in lines(run, "metrics")[-1]["cores"]}
    assert len(cores) == min(2, len(os.sched_getaffinity(0)))
    before = summary(first)
    assert [run["seed"] for run in sweep(QUICK, settings, dir="out", seeds=3)["runs"]] == [0, 1, 2]
    assert (summary(first), compare("out")["groups"][0]["runs"]) == (before, 3)
    with pytest.raises(ConfigError, match="fewer seeds"):
        sweep(QUICK, settings, dir="out", seeds=2)


@pytest.mark.slow
@pytest.mark.faults
def test_a_signal_saves_every_run_and_a_second_sweep_cannot_share_the_folder():
    with started("sweep", "--dir", "out", "--seeds", 3, "--jobs", 2, *ARGUMENTS, "run.steps=1e9") as process:
        wait_for(lambda: all(lines(f"out/seed={seed}", "metrics") for seed in (0, 1)))
        with pytest.raises(ConfigError, match="is using"):
            sweep(QUICK, dir="out")
        family = process.children(recursive=True)
        process.terminate()
        assert process.wait(40) == 143
    assert (alive(family), statuses()) == ([], ["interrupted", "interrupted", "waiting"])
    assert summary("out/seed=0")["steps"] == checkpoint("out/seed=0")[1]["steps"] > 0
    assert "has not begun" in Path("out/report.html").read_text()


@pytest.mark.slow
@pytest.mark.faults
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["grid", "search", "pbt"])
def test_killed_ten_times_it_ends_with_every_run_done_once(kind):
    extra = {"search": {"trials": 4, "prune": False}, "pbt": {"every_steps": 10_000}}.get(kind, {})
    Path("ranges.json").write_text(json.dumps({"ranges": {"algorithm.lr": {"low": 1e-4, "high": 1e-2}}, **extra}))
    how = {
        "grid": ["--grid", "algorithm.epochs=[1, 2]", "--seeds", 4],
        "search": ["--search", "ranges.json", "--seeds", 2],
    }
    words = ["sweep", "--dir", "out", *how.get(kind, ["--pbt", "ranges.json"]), *ARGUMENTS, "run.steps=30000"]
    words += ["run.checkpoint_seconds=0.5"]
    rng, finished = random.Random(0), {}
    for _ in range(10):
        with started(*words) as process:
            if rng.random() < 0.8:
                wait_for(lambda: " running" in process.said() or process.poll() is not None)
            time.sleep(rng.uniform(0, 5))
            family = process.children(recursive=True) if process.poll() is None else []
            if family:
                process.kill()
            wait_for(lambda family=family: not alive(family), 5)
        finished = {path: path.read_text() for path in Path("out").glob("*/summary.json")} | finished
    assert command(*words).returncode == 0
    assert not psutil.Process().children()
    runs = [path.parent for path in Path("out").glob("*/summary.json")]
    assert statuses() == ["finished"] * len(runs) == ["finished"] * (4 if kind == "pbt" else 8)
    for run in runs:
        steps = [line["steps"] for line in lines(run, "metrics")]
        assert (steps == sorted(steps), 30_000 <= summary(run)["steps"] < 30_008) == (True, True)
        assert len(lines(run, "episodes")) == summary(run)["episodes"]
    if kind != "pbt":
        assert finished == {path: path.read_text() for path in finished}


def test_a_finished_grid_is_evaluated_without_training_again_once_it_is_given_eval():
    sweep(QUICK, dir="out")
    [run] = [path.parent for path in Path("out").glob("*/summary.json")]
    trained = summary(run)["weights_sha256"]
    with pytest.raises(ConfigError, match=r"repeat the run's or the sweep's command with eval=\{\}"):
        compare("out", metric="eval/return_mean")
    [entry] = sweep(QUICK, {"eval.episodes": 2}, dir="out")["runs"]
    [scores] = lines(run, "eval")
    assert (summary(run)["weights_sha256"], entry["status"]) == (trained, "finished")
    assert compare("out", metric="eval/return_mean")["groups"][0]["mean"] == entry["score"] == scores["return_mean"]
