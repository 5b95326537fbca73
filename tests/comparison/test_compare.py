import csv
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import Image
from support import command

from simmaster import ConfigError, compare
from simmaster.config.loading import dump_config, load_config
from simmaster.rundir.sweep_file import SweepRecord, SweepRun


def write_log(path, records):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records) + '{"steps": 9')  # Still being written.


def run(name, points, status="finished", error=None, **settings):
    Path(name).mkdir(parents=True)
    Path(name, "config.yaml").write_text(dump_config(load_config({"env.id": "A-v0"}, settings)))
    Path(name, "summary.json").write_text(json.dumps({"status": status, "error": error}))
    lines = [{"steps": steps, "seconds": steps / 10, "return_mean": mean} for steps, mean in points]
    write_log(f"{name}/metrics.jsonl", lines)
    return name


def seeds(name, finals, **settings):
    return [run(f"{name}{n}", [(10, each)], **settings, **{"run.seed": n}) for n, each in enumerate(finals)]


def table(file):
    return list(csv.reader(Path(file).read_text().splitlines()))


def test_runs_that_differ_only_in_seed_are_one_curve():
    runs = [
        run("a", [(5, None), (10, 0), (30, 20)]),
        run("b", [(10, 7)], **{"algorithm.lr": 0.5}),
        run("c", [(10, 2), (20, 4), (40, 0)], **{"run.seed": 1, "run.cores": 1}),
    ]
    said = command("compare", *runs, "a", "--out", "curves.csv").stdout
    assert "algorithm.lr=0.0005 2 10.0 -117.1 to 137.1 30 to 40" in " ".join(said.split())
    assert "a is short of the 40 steps of another seed" in said
    header, *rows = table("curves.csv")
    assert header[:6] == ["group", "steps", "runs", "return_mean", "return_min", "return_max"]
    assert [[row[0], *map(float, row[1:6])] for row in rows] == [
        ["algorithm.lr=0.0005", 10, 2, 1, 0, 2],
        ["algorithm.lr=0.0005", 20, 2, 7, 4, 10],
        ["algorithm.lr=0.0005", 30, 2, 11, 2, 20],
        ["algorithm.lr=0.0005", 40, 1, 0, 0, 0],
        ["algorithm.lr=0.5", 10, 1, 7, 7, 7],
    ]
    assert [*map(float, rows[0][6:]), *rows[-1][6:]] == pytest.approx([1 - 12.7062, 1 + 12.7062, "", ""], abs=1e-3)


def test_the_printed_forms_hold_only_data():
    runs = seeds("a", [1, 2, 3]) + seeds("b", [5], **{"algorithm.epochs": 1})
    first, second = json.loads(command("compare", *runs, "--json").stdout)["groups"]
    assert [first[key] for key in ("runs", "mean", "low", "high")] == pytest.approx([3, 2, -0.484, 4.484], abs=1e-3)
    assert [second[key] for key in ("name", "runs", "mean", "low", "high")] == ["algorithm.epochs=1", 1, 5, None, None]
    rows = list(csv.DictReader(command("compare", *runs, "--csv").stdout.splitlines()))
    assert [(row["runs"], row["value"]) for row in rows] == [("3", "2.0"), ("1", "5.0")]


def test_an_evaluations_numbers_stand_at_the_steps_and_seconds_of_its_weights():
    run("a", [(100, 1), (200, 1)])
    scores = [{"steps": steps, "return_mean": 0, "info": {"success": steps / 200}} for steps in (50, 200)]
    write_log("a/eval.jsonl", scores)
    assert compare("a", "out.csv", metric="eval/info/success", x="seconds")["groups"][0]["mean"] == 1
    assert [row[1:4] for row in table("out.csv")[1:]] == [["5.0", "1", "0.25"], ["20.0", "1", "1.0"]]


def test_the_interval_of_a_success_rate_stays_from_0_to_1():
    for name, rate in zip(runs := seeds("a", [0, 0]), [0.2, 1.0], strict=True):
        write_log(f"{name}/metrics.jsonl", [{"steps": 1, "info/success": rate, "info/speed": rate}])
    rate, speed = (compare(runs, f"{name}.csv", metric=f"info/{name}")["groups"][0] for name in ("success", "speed"))
    assert (rate["low"], rate["high"], table("success.csv")[1][6:]) == (0, 1, ["0.0", "1.0"])
    assert speed["low"] < 0 < 1 < speed["high"]


def test_variants_can_be_labelled_and_a_repeated_seed_is_pointed_out():
    runs = [*seeds("a", [1]), *seeds("again", [2]), *seeds("b", [5], **{"algorithm.epochs": 1})]
    found = compare(runs, labels=["Ours", "Baseline"])
    assert [(each["name"], each["runs"]) for each in found["groups"]] == [("Ours", 2), ("Baseline", 1)]
    assert found["notes"] == ["again0 has the same seed as a0, so the interval may be too narrow."]
    with pytest.raises(ConfigError, match=r"label for each of these, in order: .*; algorithm.epochs=1"):
        compare(runs, labels=["Ours"])


def swept(folder, *variants, **shared):
    entries = [SweepRun(name=str(n), settings=each, seed=0, status="finished") for n, each in enumerate(variants)]
    for entry in entries:
        run(f"{folder}/{entry.name}", [(10, 1)], **entry.settings, **shared)
    SweepRecord(kind="grid", config="", definition={}, runs=entries).write(Path(folder))
    return folder


def test_the_runs_of_several_sweeps_are_named_only_by_settings_that_they_have():
    def names(*folders):
        return [group["name"] for group in compare(folders)["groups"]]

    nets = swept("nets", {"policy": {}}, {"policy": {"recurrent": "gru"}})
    assert names(nets, swept("lstm", {}, **{"policy.recurrent": "lstm"})) == [
        f"policy.recurrent={kind}" for kind in ("none", "gru", "lstm")
    ]
    assert names("nets/0", swept("small", {"policy.network_kwargs.hidden": [8]})) == [
        "no policy.network_kwargs.hidden",
        "policy.network_kwargs.hidden=[8]",
    ]
    deep = swept("deep", {}, **{"policy.network_kwargs.hidden": [1000] * 12})
    assert names(nets, deep) == ["nets: policy={}", "nets: policy={recurrent: gru}", "deep"]


def test_no_failed_or_empty_run_goes_unmentioned():
    runs = [
        run("good", [(10, 4)]),
        run("broken", [(2, 0)], "failed", "Traceback\nValueError: jammed", **{"run.seed": 1}),
        run("empty", [(10, None)], **{"run.seed": 2}),
    ]
    found = compare(runs, "out.md")
    assert [found["groups"][0][key] for key in ("runs", "planned", "mean")] == [2, 3, 2]
    assert found["notes"] == [
        "broken failed. It counts as it stood at 2 steps. Its error: ValueError: jammed",
        "empty has no return_mean, so it is left out.",
    ]
    assert all(text in Path("out.md").read_text() for text in [*found["notes"], "| 2 of 3 |"])


def test_variants_are_matched_across_tasks_whose_other_settings_differ():
    runs = []
    for task, (unit, segment) in {"A-v0": (1, 8), "B-v0": (1000, 16)}.items():
        for epochs, finals in {1: [0, 1], 2: [3, 4]}.items():
            settings = {"env.id": task, "algorithm.segment_steps": segment, "algorithm.epochs": epochs}
            runs += seeds(f"{task}-{epochs}-", [unit * each for each in finals], **settings)
    runs += seeds("lone", [2], **{"algorithm.segment_steps": 8, "algorithm.epochs": 3})
    found = compare(runs, ["out.png", "out.pdf", "out.html", "out.json"])
    assert found == json.loads(Path("out.json").read_text())
    assert [each["name"] for each in found["groups"][1:3]] == ["A-v0: algorithm.epochs=2", "B-v0: algorithm.epochs=1"]
    assert [(each["runs"], each["mean"]) for each in found["interquartile_means"]] == [(4, 0.125), (4, 0.875)]
    assert [(each["variant"], each["probability"]) for each in found["improvements"]] == [("algorithm.epochs=2", 1)]
    assert found["notes"][0].startswith("algorithm.epochs=3 has no value on B-v0")


def test_python_objects_that_may_differ_are_not_taken_for_seeds():
    makers = [lambda n=n: n for n in range(2)]
    runs = [run(f"r{n}s{seed}", [(1, n)], **{"env.id": makers[n], "run.seed": seed}) for n in (0, 1) for seed in (0, 1)]
    assert [(each["runs"], each["mean"]) for each in compare(runs)["groups"]] == [(2, 0), (2, 1)]


def test_a_policy_is_chosen_by_name_whether_or_not_it_has_company():
    alone, both = run("alone", [(1, 5)], **{"policies.prey.agents": "*"}), run("both", [])
    line = {"steps": 1, "return_mean": 2, "policies/hunter/return_mean": 2, "policies/prey/return_mean": -2}
    write_log("both/metrics.jsonl", [line])
    for policy, means in ((None, [5, 2]), ("prey", [5, -2])):
        assert [each["mean"] for each in compare([alone, both], policy=policy)["groups"]] == means
    with pytest.raises(ConfigError, match=r"alone has no policy 'hunter'\. Choose from: prey"):
        compare([both, alone], policy="hunter")


def test_a_name_stays_text_everywhere():
    odd = run(r"=_$\frac$<b>|*a*_", [(1, 1), (2, 2)])
    compare(odd, [f"out.{kind}" for kind in ("png", "svg", "csv", "md", "html")])
    with Image.open("out.png") as picture:
        assert picture.width > 1000
    for text in (Path("out.svg").read_text(), Path("out.html").read_text()):
        assert r"=_$\frac$&lt;b&gt;|*a*_" in text
    assert r"<td>=_$\frac$&lt;b&gt;|*a*_</td>" in MarkdownIt().enable("table").render(Path("out.md").read_text())
    assert table("out.csv")[1][0] == f"'{odd}"


@pytest.mark.parametrize(
    ("folder", "out", "metric", "message"),
    [
        ("runs/a", "out.txt", "return_mean", "must end in .png or .svg"),
        ("runs", "out.csv", "return_mean", r"folder of runs. To compare them all, give runs/\*"),
        ("runs/aa", "out.csv", "return_mean", "Did you mean runs/a"),
        ("runs/a", "out.csv", "return_mean", "no episode has ended"),
        ("runs/a", "out.csv", "return_men", "Did you mean 'return_mean'"),
    ],
)
def test_a_mistake_is_named(folder, out, metric, message):
    run("runs/a", [(5, None)])
    with pytest.raises(ConfigError, match=message):
        compare([folder], out, metric=metric)
    assert not Path(out).exists()


@pytest.mark.parametrize(("episodes", "notes"), [(264, ["about the last 50 % of a run"]), (1000, [])])
def test_a_training_mean_that_goes_far_back_gets_a_note(episodes, notes):
    name = run("a", [], **{"env.count": 32, "run.return_window": 100})
    write_log("a/metrics.jsonl", [{"steps": 1000, "seconds": 1, "return_mean": 5, "episodes": episodes}])
    found = compare(name)["notes"]
    assert [part in note for part, note in zip(notes, found, strict=True)] == [True] * len(notes)


def test_a_latex_table_keeps_a_label_as_text():
    compare(seeds("a", [1, 3]), "table.tex", labels=[r"[a_b] 5% & \input{x}"])
    text = Path("table.tex").read_text()
    assert r"{}[a\_b] 5\% \& \textbackslash{}input\{x\} & 2 & 2.00 & " in text
    assert text.count(r"\begin{tabular}{lrrrr}") == text.count(r"\end{tabular}") == 1
