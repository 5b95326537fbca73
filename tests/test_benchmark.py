"""That the benchmark's sums are right, and that it runs. No speed is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import speed.showing
    import speed.tables

    return speed


def test_rounds_alternate_and_a_ratio_is_to_the_fastest_peer_that_is_there(speed):
    order, tables = [], speed.tables

    def contender(name, *values):
        samples = map(tables.Sample, values)
        return tables.Contender(lambda: order.append(name) or next(samples))

    contenders = {"a": contender("a", 9, 1, 6), "b": contender("b", 2, 2, 50), "c": contender("c", 3, 3, 3), "d": None}
    table = tables.interleave("Work", contenders, 3)
    table.compare("a", "b", "c", at_least=2.5)
    table.compare("a", "b", "d", at_least=1)
    table.compare("a", "d", at_least=1)
    text = speed.showing.as_text(table)
    assert "".join(order) == "abccbaabc"
    assert [(ratio.value, bool(ratio.verdict)) for ratio in table.ratios] == [(2, True), (3, False), (None, False)]
    assert all(words in text for words in ("(1 to 9)", "missing", "a ÷ c: 2.00, which MISSES", "a ÷ d: not measured"))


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
