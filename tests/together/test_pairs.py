"""Each pair of features is in a run that learns, or is refused. The tables in docs/features.md say which."""

import json
import re
from fnmatch import fnmatchcase
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from feature_toys import feature_toy
from features import (
    EPISODES_SHOWN,
    GRADIENTS,
    OFF_POLICY,
    TARGET,
    begin_and_resume,
    config_for,
    frozen_in,
    given,
    prepare,
    task_of,
)
from games import game
from hosts import started, two_ranks
from support import checkpoint, lines, slow
from toys import toy

from simmaster import ConfigError, load_policy, train

pytestmark = pytest.mark.usefixtures("frequent_reports")

ALGORITHMS = [*GRADIENTS, *OFF_POLICY, "finite_differences"]
ALWAYS = ["recurrence", "masks", "dict", "resume"]
STARTS = ["optimizer", "weights", "demonstrations"]
TABLES = [[*ALWAYS, "policies", "deterministic", "remote", "ranks", "own_policy"], [*STARTS, "tensor", "hindsight"]]
"""The columns of the page's tables."""
FEATURES = [*ALGORITHMS, *TABLES[0], *TABLES[1]]

POSSIBLE = {name: ["dict", "resume"] if name == "sac" else ALWAYS for name in ALGORITHMS}
DETERMINISTIC = [[name, *POSSIBLE[name], "policies", "deterministic"] for name in [*GRADIENTS, *OFF_POLICY]]
DETERMINISTIC += [[*case, "own_policy"] for case in DETERMINISTIC if case[0] in GRADIENTS]
QUICK = [*DETERMINISTIC[:3], ["ppo", *ALWAYS, "deterministic", *STARTS, "tensor"]]
DETERMINISTIC += [
    QUICK[-1],
    ["impala", *ALWAYS, "deterministic", "own_policy", *STARTS, "tensor"],
    ["ba3c", *ALWAYS, "deterministic", *STARTS, "tensor"],
    ["sac", "dict", "resume", "deterministic", "optimizer", "weights", "tensor"],
    ["sac", "dict", "resume", "deterministic", *STARTS, "hindsight"],
    ["dqn", "masks", "dict", "resume", "deterministic", *STARTS, "hindsight"],
    ["dqn", *ALWAYS, "deterministic", "policies", "optimizer", "weights"],
]
REMOTE = [[name, *POSSIBLE[name], "remote", *["policies"] * (name != "finite_differences")] for name in ALGORITHMS]
REMOTE += [["own_policy", "ppo", "remote"]]
REMOTE += [["dqn", "remote", *STARTS, "hindsight"], ["finite_differences", "recurrence", "remote", "weights"]]
RANKS = {name: [name, *ALWAYS, "policies", "ranks", *["remote"] * (name == "ppo")] for name in GRADIENTS}
RANKS["own"] = ["ppo", "ranks", "own_policy"]
RANKS["tensor"] = ["ppo", "recurrence", "ranks", *STARTS, "tensor"]
CLONE = "kept-000000000000.safetensors"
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
    ("finite_differences", "optimizer"): "algorithm.optimizer cannot be .* Choose from: adam, normalized",
    ("finite_differences", "demonstrations"): "finite_differences cannot be used with demonstrations",
    ("policies", "demonstrations"): "demonstrations are for one policy",
    **{(name, "tensor"): f"{name} cannot be used with a tensor environment" for name in ["dqn", "finite_differences"]},
    ("policies", "tensor"): "policies needs a PettingZoo environment",
    ("remote", "tensor"): "simulators.launcher cannot be used with a tensor environment",
    **{(name, "hindsight"): "hindsight is a key of sac and dqn only" for name in [*GRADIENTS, "finite_differences"]},
    ("recurrence", "hindsight", "dqn"): "hindsight cannot be used with policy.recurrent",
    ("policies", "hindsight", "dqn"): "hindsight cannot be used with several agents",
    ("ranks", "hindsight", "dqn"): "dqn cannot be used with several ranks",
    ("own_policy", "hindsight", "dqn"): "dqn cannot be used with policy.class",
    ("tensor", "hindsight", "sac"): "hindsight cannot be used with a tensor environment. To train without it",
}
"""A third name is an algorithm that the pair needs."""
ALL_REFUSED = REFUSED | {("demonstrations", "tensor", "sac"): "demonstrations for sac cannot be used with a tensor"}


def remote_host(folder, processes):
    allowed = [f"--allow={name}" for name in (toy("Cue"), toy("Aim"), game("Cues"), game("Aims"), feature_toy("Fetch"))]
    return started("simulate", "--connect", folder, "--processes", processes, "--groups", 1, *allowed)


def tensors_of(folder, prefix, name=None):
    """A checkpoint's tensors whose names begin with `prefix`, by their policy and the rest of the name."""
    named = {key.partition("/")[::2]: tensor for key, tensor in checkpoint(folder, name)[0].items()}
    return {(policy, key.removeprefix(prefix)): each for (policy, key), each in named.items() if key.startswith(prefix)}


def first_choice(policy, case, cue):
    """What a policy says at the first step of an episode with this cue or goal."""
    env = task_of(case)()
    seen, info = env.reset(seed=0)
    seen |= {"desired_goal": env.goals[cue]} if "hindsight" in case else {"cue": np.float32([2 * cue - 1])}
    action = policy.act(seen, greedy=True, **info)
    return action.argmax() if "sac" in case else action


def assert_each_feature_took_effect(case, first, folder):
    if "weights" in case:
        loaded, last = tensors_of(given(case, "weights"), "policy."), tensors_of(folder, "policy.")
        frozen = {key for key in last if fnmatchcase(key[1], f"{frozen_in(case)}*")}
        unchanged = {key for key in last if torch.equal(last[key], loaded[key])}
        assert frozen
        assert frozen | {key for key in last if fnmatchcase(key[1], "inputs.*.mean")} <= unchanged < last.keys()
    if "optimizer" in case:  # Had the resume lost its state, the origins would be the weights of that moment.
        start = tensors_of(folder, "policy.", CLONE) if "demonstrations" in case else loaded
        state = tensors_of(folder, "optimizer.policy.")
        origins = {
            (policy, key.removesuffix(".origin")): each for (policy, key), each in state.items() if "origin" in key
        }
        assert first["updates"] > 0
        assert {policy for policy, _ in origins} == {policy for policy, _ in last}
        assert not origins.keys() & frozen
        assert [key for key in origins if not torch.equal(origins[key], start[key])] == []
    if "demonstrations" in case:
        clone = load_policy(Path(folder, "checkpoints", CLONE))
        assert [first_choice(clone, case, cue) for cue in (0, 1)] == [0, 1]
        if case[0] in OFF_POLICY:
            tensors, _ = checkpoint(folder)
            assert tensors["default/replay.end"] - tensors["default/steps"] == 2 * EPISODES_SHOWN
    if "hindsight" in case:
        assert first_choice(load_policy(folder), case, 2) == 2


def assert_resumed_and_learned(case, first, second, folder):
    assert (first["stop_reason"], second["stop_reason"]) == ("steps", "stop_at_return")
    assert (first["return_mean"] < TARGET <= second["return_mean"], second["restarts"]) == (True, 0)
    assert len(lines(folder, "episodes")) == second["episodes"] > first["episodes"] > 0
    assert_each_feature_took_effect(case, first, folder)


@pytest.mark.parametrize(
    "case",
    [*QUICK, *slow(*(case for case in DETERMINISTIC if case not in QUICK))],
    ids=lambda case: f"{case[0]}, {case[-1]}",
)
def test_a_deterministic_run_learns_and_repeats(case):
    prepare(case)
    one, other = begin_and_resume(case, "one"), begin_and_resume(case, "other")
    assert_resumed_and_learned(case, *one, "one")
    compared = "policies" if "policies" in case else "weights_sha256"
    assert one[1][compared] == other[1][compared]


@pytest.mark.slow
def test_runs_learn_from_a_remote_host():
    with remote_host("out", 1):
        for case in REMOTE:
            prepare(case)
            assert_resumed_and_learned(case, *begin_and_resume(case, "out"), "out")
            Path("out").rename("-".join(case))


@pytest.mark.slow
def test_ranks_learn_as_one():
    for case in RANKS.values():
        prepare(case)
    with remote_host("ppo", 2), two_ranks("features", json.dumps(RANKS)) as ranks:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    results = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in "01"]
    for folder, ours, theirs in zip(RANKS, *results, strict=True):
        assert_resumed_and_learned(RANKS[folder], *ours, folder)
        assert ours[1]["weights_sha256"] == theirs[1]["weights_sha256"]


@pytest.mark.parametrize(("pair", "message"), ALL_REFUSED.items(), ids=map("+".join, ALL_REFUSED))
def test_a_pair_that_cannot_work_is_refused_by_name(monkeypatch, pair, message):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items() if "ranks" in pair else ():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        train(config_for(pair, "out"))
    assert not Path("out").exists()


@pytest.mark.parametrize("case", [["ppo", "demonstrations"], ["finite_differences"]], ids="+".join)
def test_a_frozen_actor_is_refused_where_nothing_else_could_learn(case):
    prepare(case)
    with pytest.raises(ConfigError, match=r"policy\.freeze leaves no parameter"):
        train(config_for(case, "out"), {"policy.freeze": ["actor", "heads"]})
    assert not Path("out").exists()


@pytest.mark.parametrize(("frozen", "is_kept"), [("*.bias_ih", True), ("*.bias_hh", False), ("actor", False)])
def test_finite_differences_keep_adam_and_the_archive_only_while_the_same_weights_are_frozen(frozen, is_kept):
    config = config_for(["finite_differences", "recurrence"], "out")
    config["algorithm"] |= {"optimizer": "adam", "batch_size": 20, "novelty": True, "eval_prob": 0.3, "zeta_size": 4}
    train(config, {"run.steps": 400, "policy.freeze": ["*.bias_ih"]})
    before, _ = checkpoint("out")
    train(config, {"run.steps": 800, "policy.freeze": [frozen]})
    after, _ = checkpoint("out")
    new = after["default/epoch"] - before["default/epoch"]
    assert min(new, before["default/epoch"], len(before["default/archive"])) > 0
    assert after["default/optimizer.theta.step"] == new + before["default/optimizer.theta.step"] * is_kept
    assert torch.equal(after["default/archive"][0], before["default/archive"][0]) == is_kept


@pytest.mark.parametrize("hindsight", ["auto", False])
def test_a_tensor_environment_with_goals_says_that_it_gets_no_hindsight(caplog, hindsight):
    train(config_for(["sac", "tensor", "hindsight"], "out"), {"algorithm.hindsight": hindsight, "run.steps": 16})
    assert caplog.text.count("a tensor environment gets no hindsight") == (hindsight == "auto")


def test_every_pair_is_tried_and_the_docs_say_how_it_went():
    cases = [*DETERMINISTIC, *REMOTE, *RANKS.values()]
    page = (Path(__file__).parents[2] / "docs" / "features.md").read_text()
    for columns, table in zip(TABLES, re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE), strict=True):
        rows = [row.split("|")[2:-1] for row in table.splitlines()[2:]]
        for first, second in combinations(FEATURES, 2):
            if second in columns and (first, second) not in MEANINGLESS:
                works = any({first, second} <= {*case} for case in cases)
                assert works != ((first, second) in [names[:2] for names in REFUSED]), (first, second)
                said = rows[FEATURES.index(first)][columns.index(second)].replace(",", "").split()[0]
                assert said == ("yes" if works else "refused"), (first, second)
