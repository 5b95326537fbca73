"""That the benchmark's sums are right, that it runs, and that the docs show its results. No speed is asserted."""

import json
import math
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

PROJECT = Path(__file__).parents[1]
BENCHMARKS = PROJECT / "benchmarks"


@pytest.fixture
def speed(monkeypatch):
    """The suites' package with every module imported, so that a name which has moved in simmaster is noticed."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    runpy.run_path(BENCHMARKS / "throughput.py")
    return sys.modules["speed"]


@pytest.fixture
def publisher(speed):
    return SimpleNamespace(**runpy.run_path(PROJECT / "scripts" / "publish_benchmark.py"))


def test_rounds_alternate_and_a_ratio_is_to_the_fastest_peer_that_is_there(speed):
    order, tables = [], speed.tables

    def contender(name, *values):
        samples = map(tables.Sample, values)
        return tables.Contender(lambda: order.append(name) or next(samples))

    contenders = {"a": contender("a", 9, 1, 6), "b": contender("b", 2, 2, 50), "c": contender("c", 3, 3, 3)}
    table = tables.interleave("Work", contenders | {"d": tables.Missing("Install it.")}, 3)
    table.compare("a", "b", "c", at_least=2.5)
    table.compare("a", "b", "d", at_least=1)
    table.compare("a", "d", at_least=1)
    text = speed.showing.as_text(speed.results.summarise(table, "suite"))
    assert "".join(order) == "abccbaabc"
    assert [(ratio.value, ratio.is_met) for ratio in table.ratios] == [(2, False), (3, None), (None, None)]
    assert all(words in text for words in ("(1 to 9)", "Install it.", "c: 2.00, which MISSES", "d: not measured"))


def test_a_score_that_never_came_is_the_longest_time_and_misses_its_mark(speed):
    times = {"a": [5, math.inf, math.inf], "b": [math.inf, 7, 9]}
    table = speed.tables.Table("Work", "seconds", {k: list(map(speed.tables.Sample, v)) for k, v in times.items()})
    table.compare("a", "b", at_most=0.5)
    text = speed.showing.as_text(speed.results.summarise(table, "suite"))
    assert all(words in text for words in ("never (5 to never)", "9 (7 to never)", "a ÷ b: never, which MISSES"))


def test_a_term_is_explained_once_where_it_first_appears(speed):
    glossary = speed.showing.Glossary()
    terms = [[line.split(":")[0].strip() for line in glossary.explain(text)] for text in ("3 MiB", "4 MiB ÷ 2 µs")]
    assert terms == [["MiB"], ["÷", "µs"]]


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def nature_cnn():
    convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    return nn.Sequential(*convolutions, nn.Flatten(), mlp(3136, 512, 6 + 1))


@pytest.mark.parametrize(
    ("work", "shape", "networks"),
    [
        ("CARTPOLE", (4,), lambda: [mlp(4, 64, 64, 2), mlp(4, 64, 64, 1)]),
        ("HOPPER", (11,), lambda: [mlp(11, 64, 64, 3), mlp(11, 64, 64, 1)]),
        ("PONG", (4, 84, 84), lambda: [nature_cnn()]),
    ],
)
def test_the_limit_counts_the_arithmetic_that_torch_counts(speed, work, shape, networks):
    row = torch.zeros(1, *shape)
    with FlopCounterMode(display=False) as counter:
        for network in networks():
            network(row)
            for _ in range(2):
                network(row).sum().backward()
    assert speed.limit.flop_a_step(getattr(speed.work, work).with_epochs(2).job) == counter.get_total_flops()


def test_a_contender_starts_without_the_variables_that_slow_openblas(speed, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    monkeypatch.setenv("OPENBLAS_L2_SIZE", "256")
    with speed.watching.started("env", ["env"], {"OPENBLAS_NUM_THREADS": "1"}) as run:
        run.wait_for_end()
        lines = (run.folder / "output.txt").read_text().splitlines()
    assert [line for line in lines if line.startswith("OPENBLAS")] == ["OPENBLAS_NUM_THREADS=1"]


@pytest.mark.parametrize(("other_cores", "trials"), [(0, 2), (1, 4)])
def test_a_peers_best_settings_are_kept_only_if_the_machine_was_idle(speed, monkeypatch, other_cores, trials):
    tried, peer = [], speed.peers.SB3

    def steady_rate(python, script, job, seconds):
        tried.append(job)
        return speed.tables.Sample(job["threads"], other_cores=other_cores)

    monkeypatch.setattr(speed.peers, "steady_rate", steady_rate)
    monkeypatch.setattr(speed.peers, "usable_cores", lambda: 2)
    Path("stable-baselines3").mkdir()
    Path("stable-baselines3/installed.txt").write_text("\n".join(peer.requirements))
    chosen = [speed.peers.best_settings(peer, Path(), speed.work.CARTPOLE.job)["threads"] for _ in range(2)]
    assert (chosen, len(tried)) == ([2, 2], trials)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_earlier_commit_is_unpacked_as_it_was_and_is_missing_without_history(speed, monkeypatch, tmp_path):
    (project := tmp_path / "project").mkdir()
    monkeypatch.setattr(speed.versions, "PROJECT", project)
    monkeypatch.setattr(speed.versions, "CACHE", tmp_path / "cache")
    absent = speed.versions.both(speed.versions.unpack("HEAD"), print)["commit HEAD"]
    assert "clone with its history" in absent.advice
    git = ["git", "-C", project, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    for text in ("old", "new"):
        (project / "code.py").write_text(text)
        subprocess.run([*git, "add", "."], check=True)
        subprocess.run([*git, "commit", "-qm", text], check=True)
    earlier = speed.versions.unpack("HEAD~1")
    assert (earlier.folder / "code.py").read_text() == "old"
    assert earlier.mark(2.5) is None
    assert speed.versions.unpack("HEAD~2").folder is None


def test_publishing_rewrites_only_its_region_and_refuses_a_run_that_lacks_a_contender(speed, publisher, tmp_path):
    def results(earlier_seconds):
        times = {"simmaster": [111, 333, 222], "commit 1234567": earlier_seconds}
        details = {"steps": 4e5, "steps_a_second": 2000}
        samples = {name: [speed.tables.Sample(time, details=details) for time in times[name]] for name in times}
        table = speed.tables.Table("Pong", "seconds", samples)
        table.compare(*times, at_most=0.6)
        run = {"options": "--suite learning", "date": "2026-01-01", "cpu": "A CPU", "cores": 2}
        return run | {"finished_suites": ["learning"], "tables": [speed.results.summarise(table, "learning")]}

    Path("docs").mkdir()
    shutil.copy(PROJECT / publisher.PERFORMANCE, publisher.PERFORMANCE)
    with pytest.raises(SystemExit, match="lacks a contender"):
        publisher.publish(tmp_path, results([]))
    publisher.publish(tmp_path, results([444, 444, 444]))
    before, after = ((folder / publisher.PERFORMANCE).read_text() for folder in (PROJECT, tmp_path))
    assert "| simmaster | 111, 333, 222 | 222 |" in after
    assert "| 0.50 | at most 0.6: met |" in after
    assert after.partition("region: learning")[0] == before.partition("region: learning")[0]
    assert after.partition("end of learning")[2] == before.partition("end of learning")[2]


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("published/*.json")), ids=lambda path: path.stem)
def test_the_pages_show_the_published_results(publisher, path):
    pages = publisher.redrawn(PROJECT, path.stem, json.loads(path.read_text()))
    assert [page.name for page, text in pages.items() if page.read_text() != text] == []


@pytest.mark.slow
def test_a_users_config_is_measured_and_its_bound_named():
    Path("slow.py").write_text(
        "import time, gymnasium\n"
        "def make(): return gymnasium.wrappers.TransformReward(gymnasium.make('CartPole-v1'), wait)\n"
        "def wait(reward): return time.sleep(0.02) or reward\n"
    )
    Path("mine.yaml").write_text("{env: {id: slow.py:make, count: 2}, run: {dir: precious}}")
    options = ["--config", "mine.yaml", "algorithm.segment_steps=8", "algorithm.epochs=1", "--quick"]
    text = subprocess.check_output([sys.executable, BENCHMARKS / "throughput.py", *options], text=True)
    [table] = json.loads(Path("runs/benchmark/results.json").read_text())["tables"]
    assert "Bound by the simulators" in text
    assert table["contenders"]["simmaster"]["latency_ms"]["median"] > 0
    assert Path("runs/benchmark/results.png").exists()
    assert not Path("precious").exists()
