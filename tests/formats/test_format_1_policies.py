"""Weights of format 1 keep their meaning, for each kind of policy and each space whose encoding has changed since.

The folders are never edited or made anew. `expected.json` has the value and the greedy action that each policy gave,
when it was written, for four observations in turn.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from format_toys import observation_at
from support import checkpoint, slow, summary

from simmaster import evaluate, export, load_policy, make_policy, train

FOLDERS = Path(__file__).with_name("1-policies")
EXPECTED = json.loads((FOLDERS / "expected.json").read_text())
NETWORKS = {"codes": "format_toys:Corners", "other_images": "format_toys:Corners"}
QUICK_EXPORTS = ["wide_actions", "codes"]


@pytest.fixture
def code(name):
    """Copies the run to `old`, and gives the overrides that name its code again."""
    shutil.copytree(FOLDERS / name, "old")
    network = {"policy.network": NETWORKS[name]} if name in NETWORKS else {}
    return {"env.id": "format_toys:Race" if name == "self_play" else "format_toys:Steer", **network}


def assert_acts_as_it_did(policy, name):
    seen = [observation_at(policy.observation_space, step) for step in range(4)]
    found = [[policy.value(observation), *policy.act(observation, greedy=True)] for observation in seen]
    np.testing.assert_allclose(found, EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_loads_and_evaluates_with_the_actions_that_it_had(name, code):
    policy = load_policy("old", network=NETWORKS.get(name))
    assert_acts_as_it_did(policy, name)
    twin = make_policy(policy.observation_space, policy.action_space, **policy.policy_keys)
    twin.set_weights(policy.get_weights())
    assert_acts_as_it_did(twin, name)
    score = 0 if name == "self_play" else sum(action for _, action, _ in EXPECTED[name])  # A race is zero-sum.
    assert evaluate("old", code, episodes=1, greedy=True)["returns"] == pytest.approx([score], abs=1e-3)


@pytest.mark.parametrize("name", QUICK_EXPORTS + slow(*(name for name in EXPECTED if name not in QUICK_EXPORTS)))
def test_its_export_gives_the_actions_that_it_had(name, code):
    import onnxruntime

    export("old", "policy.onnx", {key: value for key, value in code.items() if key != "env.id"})
    session = onnxruntime.InferenceSession("policy.onnx")
    space = load_policy("old", network=NETWORKS.get(name)).observation_space
    state = {"state": np.zeros((1, 4), np.float32)} if name == "recurrent" else {}
    for step, (_, *expected) in enumerate(EXPECTED[name]):
        seen = observation_at(space, step)
        parts = {f"observation.{key}": seen[key] for key in seen} if isinstance(seen, dict) else {"observation": seen}
        action, *rest = session.run(None, {key: part[None] for key, part in parts.items()} | state)
        state = dict(zip(state, rest, strict=True))
        np.testing.assert_allclose(action[0], expected, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_resumes_and_its_new_checkpoints_keep_the_old_meaning(name, code):
    before, (old, _) = summary("old"), checkpoint("old")
    settings = {"run.dir": "old", "run.steps": before["steps"] + 100, "simulators.processes": 0, "algorithm.lr": 0}
    assert train("old/config.yaml", code | settings)["updates"] > before["updates"]
    policy = load_policy("old", network=NETWORKS.get(name))
    weights = {key.partition("/policy.")[2]: tensor.numpy() for key, tensor in old.items() if "/policy." in key}
    for key, array in policy.get_weights().items():  # With a rate of 0, only the statistics move, and not far.
        if key.startswith("inputs.") and key.endswith(".scale"):
            assert np.median(array / weights[key]) == pytest.approx(1, abs=0.2)
        elif not key.startswith(("inputs.", "returns.")):
            np.testing.assert_array_equal(array, weights[key])
    policy.set_weights(weights)
    assert_acts_as_it_did(policy, name)


@pytest.mark.parametrize("name", ["wide_actions"])
def test_a_new_run_that_loads_its_weights_keeps_their_meaning(name, code):
    config = {"env": {"kwargs": {"spaces": name}, "count": 4}, "policy": {"load": "old", "network_kwargs.hidden": [4]}}
    result = train(config, code | {"run.steps": 128, "simulators.processes": 0, "algorithm.lr": 0})
    assert 0 < result["return_mean"] < 10  # Were the bounds now used as a scale, it would be millions.
