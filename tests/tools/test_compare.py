import csv
import json
from pathlib import Path

import pytest
from PIL import Image
from support import command

from simmaster import ConfigError
from simmaster.config.loading import dump_config, load_config
from simmaster.tools.compare import compare


def run(name, points, **settings):
    Path(name).mkdir(parents=True)
    Path(name, "config.yaml").write_text(dump_config(load_config({"env.id": "A-v0"}, settings)))
    records = "".join(json.dumps({"steps": steps, "return_mean": mean}) + "\n" for steps, mean in points)
    Path(name, "metrics.jsonl").write_text(records + '{"steps": 9')  # As if it were still being written.
    return name


def test_runs_that_differ_only_in_seed_are_one_curve():
    runs = [
        run("a", [(5, None), (10, 0), (30, 20)]),
        run("b", [(10, 7)], **{"algorithm.lr": 0.5}),
        run("c", [(10, 2), (20, 4), (40, 0)], **{"run.seed": 1}),
    ]
    result = command("compare", *runs, "a", "--out", "curves.csv")
    assert "algorithm.lr=0.0005: 2 seeds, mean return 11 at 30 steps" in result.stdout
    rows = list(csv.reader(Path("curves.csv").read_text().splitlines()))
    assert [[row[0], *map(float, row[1:])] for row in rows[1:]] == [
        ["algorithm.lr=0.0005", 10, 2, 1, 0, 2],
        ["algorithm.lr=0.0005", 20, 2, 7, 4, 10],
        ["algorithm.lr=0.0005", 30, 2, 11, 2, 20],
        ["algorithm.lr=0.0005", 40, 1, 0, 0, 0],
        ["algorithm.lr=0.5", 10, 1, 7, 7, 7],
    ]


def test_python_objects_that_may_differ_are_not_taken_for_seeds():
    makers = [lambda n=n: n for n in range(2)]
    runs = [run(f"r{n}s{seed}", [(1, n)], **{"env.id": makers[n], "run.seed": seed}) for n in (0, 1) for seed in (0, 1)]
    assert [(curve.runs[0], curve.mean[0]) for curve in compare(runs, "out.csv")] == [(2, 0), (2, 1)]


def test_a_policy_is_chosen_by_name_whether_or_not_it_has_company():
    alone, both = run("alone", [(1, 5)], **{"policies.prey.agents": "*"}), run("both", [])
    line = {"steps": 1, "return_mean": 2, "policies/hunter/return_mean": 2, "policies/prey/return_mean": -2}
    Path(both, "metrics.jsonl").write_text(json.dumps(line) + "\n")
    for policy, means in ((None, [5, 2]), ("prey", [5, -2])):
        assert [curve.mean[0] for curve in compare([alone, both], "out.csv", policy)] == means
    with pytest.raises(ConfigError, match=r"alone has no policy 'hunter'\. Choose from: prey"):
        compare([both, alone], "out.csv", "hunter")


def test_a_name_stays_text_in_a_picture_and_in_a_table():
    odd = run(r"=_$\frac$<b>", [(1, 1), (2, 2)])
    for kind in ("png", "svg", "csv"):
        compare([odd], f"out.{kind}")
    with Image.open("out.png") as picture:
        assert picture.width > 1000
    assert r"=_$\frac$&lt;b&gt;" in Path("out.svg").read_text()
    assert Path("out.csv").read_text().splitlines()[1].startswith("'=")


@pytest.mark.parametrize(
    ("folder", "out", "message"),
    [
        ("runs/a", "out.txt", "must end in .png or .svg or .csv"),
        ("runs", "out.csv", "folder of runs. Name one, such as runs/a"),
        ("runs/aa", "out.csv", "Did you mean runs/a"),
        ("runs/a", "out.csv", "no episode has ended"),
    ],
)
def test_a_mistake_is_named(folder, out, message):
    run("runs/a", [(5, None)])
    with pytest.raises(ConfigError, match=message):
        compare([folder], out)
    assert not Path(out).exists()
