"""What format 2 added stays readable: off-policy runs with their replay buffers, exact runs and a policy's own file.

The folders are never edited or made anew. `expected.json` has the value and the greedy action that each policy gave,
when it was written, for four observations in turn.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import flatdim, unflatten
from support import checkpoint, lines, summary

from simmaster import load_policy, train

FOLDERS = Path(__file__).with_name("2-policies")
EXPECTED = json.loads((FOLDERS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_it_acts_as_it_did(name):
    policy = load_policy(FOLDERS / name)
    space = policy.observation_space
    seen = [unflatten(space, np.sin(np.arange(flatdim(space)) + step, dtype=np.float32) / 5) for step in range(4)]
    found = [[policy.value(observation), *np.ravel(policy.act(observation, greedy=True))] for observation in seen]
    np.testing.assert_allclose(found, EXPECTED[name], atol=1e-3)


@pytest.mark.parametrize("name", ["sac", "dqn", "hindsight", "exact"])
def test_it_resumes_with_its_optimiser_and_its_replay_buffer(name):
    shutil.copytree(FOLDERS / name, "old")
    before, (old, _) = summary("old"), checkpoint("old")
    result = train("old/config.yaml", {"run.dir": "old", "run.steps": 400, "simulators.processes": 0})
    new, _ = checkpoint("old")
    assert result["updates"] > before["updates"]
    counters = [key for key in old if key.startswith("default/optimizer.") and key.endswith(".step")]
    assert counters
    assert all(new[key] > old[key] for key in counters)
    if name != "exact":
        assert lines("old", "metrics")[-1]["replay_steps"] == result["steps"]
