"""Each pair of features is in a run that learns, or is refused. The table in docs/features.md says which."""

import json
import re
from itertools import combinations
from pathlib import Path

import pytest
from features import GRADIENTS, OFF_POLICY, TARGET, begin_and_resume, config_for
from games import game
from hosts import started, two_ranks
from support import lines, slow
from toys import toy

from simmaster import ConfigError, train

pytestmark = pytest.mark.usefixtures("frequent_reports")

ALGORITHMS = [*GRADIENTS, *OFF_POLICY, "finite_differences"]
ALWAYS = ["recurrence", "masks", "dict", "resume"]
FEATURES = [*ALGORITHMS, *ALWAYS, "policies", "deterministic", "remote", "ranks", "own_policy"]

POSSIBLE = {name: ["dict", "resume"] if name == "sac" else ALWAYS for name in ALGORITHMS}
DETERMINISTIC = [[name, *POSSIBLE[name], "policies", "deterministic"] for name in [*GRADIENTS, *OFF_POLICY]]
DETERMINISTIC += [[*case, "own_policy"] for case in DETERMINISTIC if case[0] in GRADIENTS]
REMOTE = [[name, *POSSIBLE[name], "remote", *["policies"] * (name != "finite_differences")] for name in ALGORITHMS]
REMOTE += [["own_policy", "ppo", "remote"]]
RANKS = {name: [name, *ALWAYS, "policies", "ranks", *["remote"] * (name == "ppo")] for name in GRADIENTS}
RANKS["own"] = ["ppo", "ranks", "own_policy"]
MEANINGLESS = [("sac", "masks")]
REFUSED = {
    **{(name, "own_policy"): f"{name} cannot be used with policy.class" for name in OFF_POLICY},
    **{(name, "ranks"): f"{name} cannot be used with several ranks" for name in OFF_POLICY},
    ("sac", "recurrence"): "sac cannot be used with policy.recurrent",
    ("finite_differences", "own_policy"): "finite_differences cannot be used with policy.class",
    ("finite_differences", "policies"): "finite_differences cannot be used with policies",
    ("finite_differences", "deterministic"): "finite_differences cannot be used with run.deterministic",
    ("finite_differences", "ranks"): "several ranks. It has one learner",
    ("deterministic", "remote"): "run.deterministic cannot be kept with outside simulators",
    ("deterministic", "ranks"): "run.deterministic cannot be kept with several ranks",
}


def remote_host(folder, processes):
    allowed = [f"--allow={name}" for name in (toy("Cue"), toy("Aim"), game("Cues"), game("Aims"))]
    return started("simulate", "--connect", folder, "--processes", processes, "--groups", 1, *allowed)


def assert_resumed_and_learned(first, second, folder):
    assert (first["stop_reason"], second["stop_reason"]) == ("steps", "stop_at_return")
    assert (first["return_mean"] < TARGET <= second["return_mean"], second["restarts"]) == (True, 0)
    assert len(lines(folder, "episodes")) == second["episodes"] > first["episodes"] > 0


@pytest.mark.parametrize(
    "case", [*DETERMINISTIC[:3], *slow(*DETERMINISTIC[3:])], ids=lambda case: f"{case[0]}, {case[-1]}"
)
def test_a_deterministic_run_learns_and_repeats(case):
    one, other = begin_and_resume(case, "one"), begin_and_resume(case, "other")
    assert_resumed_and_learned(*one, "one")
    assert one[1]["policies"] == other[1]["policies"]


@pytest.mark.slow
def test_runs_learn_from_a_remote_host():
    with remote_host("out", 1):
        for case in REMOTE:
            assert_resumed_and_learned(*begin_and_resume(case, "out"), "out")
            Path("out").rename(case[0])


@pytest.mark.slow
def test_ranks_learn_as_one():
    with remote_host("ppo", 2), two_ranks("features", json.dumps(RANKS)) as ranks:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    results = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in "01"]
    for folder, ours, theirs in zip(RANKS, *results, strict=True):
        assert_resumed_and_learned(*ours, folder)
        assert ours[1]["weights_sha256"] == theirs[1]["weights_sha256"]


@pytest.mark.parametrize(("pair", "message"), REFUSED.items(), ids=map("+".join, REFUSED))
def test_a_pair_that_cannot_work_is_refused_by_name(monkeypatch, pair, message):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items() if "ranks" in pair else ():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        train(config_for(pair, "out"))
    assert not Path("out").exists()


def test_every_pair_is_tried_and_the_docs_say_how_it_went():
    cases = [*DETERMINISTIC, *REMOTE, *RANKS.values()]
    page = (Path(__file__).parents[2] / "docs" / "features.md").read_text()
    rows = [row.split("|")[2:-1] for row in re.findall(r"^\| \S.*", page, re.MULTILINE)[1 : len(FEATURES)]]
    columns = FEATURES[len(ALGORITHMS) :]
    for first, second in combinations(FEATURES, 2):
        if second in columns and (first, second) not in MEANINGLESS:
            works = any({first, second} <= {*case} for case in cases)
            assert works != ((first, second) in REFUSED), (first, second)
            assert rows[FEATURES.index(first)][columns.index(second)].split()[0] == ("yes" if works else "refused")
