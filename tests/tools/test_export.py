import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from gymnasium import spaces
from support import checkpoint, command, run_toy
from toys import Anything

from simmaster import ConfigError, export, load_policy
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import to_keys
from simmaster.spaces.nests import flatten

ELSEWHERE = """
import pickle, sys, numpy, onnxruntime
session, outputs = onnxruntime.InferenceSession("out/policy.onnx"), []
names = [port.name for port in session.get_outputs()]
state = {p.name: numpy.zeros((5, p.shape[1]), "float32") for p in session.get_inputs() if p.name == "state"}
for inputs in pickle.load(sys.stdin.buffer):
    outputs.append(dict(zip(names, session.run(names, inputs | state))))
    state = {"state": outputs[-1].pop("next_state")} if state else {}
assert not {"simmaster", "torch"} & sys.modules.keys()
pickle.dump(outputs, sys.stdout.buffer)
"""
IMAGE, VECTOR = spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Box(-3, 3, (4,))
NESTED = spaces.Dict(
    eye=spaces.Box(0, 255, (2, 16, 16), np.uint8),
    body=spaces.Tuple(
        [spaces.MultiDiscrete([3, 2]), spaces.Box(0, 9, (), np.uint16), spaces.Box(0, 1, (2,), np.float64)]
    ),
)
MIXED = spaces.Tuple(
    [spaces.MultiDiscrete([2, 5], start=[1, -2]), spaces.MultiBinary(2), spaces.Box(0, 9, (2,), np.int8)]
)


def named(role, values):
    rows = [flatten(value) for value in values]
    return {".".join(map(str, [role, *to_keys(path)])): np.stack([row[path] for row in rows]) for path in rows[0]}


@pytest.mark.parametrize(
    ("observations", "actions", "policy"),
    [
        (IMAGE, spaces.Discrete(6), {"network": "nature_cnn", "normalize_observations": True}),
        (NESTED, MIXED, {"recurrent": "lstm", "network": "impala_resnet"}),
        (VECTOR, spaces.Box(np.float32([-2, 0, -np.inf]), np.float32([2, 50, np.inf])), {"recurrent": "gru"}),
    ],
    ids=["image", "nested-lstm", "continuous-gru"],
)
def test_onnx_runtime_alone_picks_the_loaded_policys_greedy_actions(observations, actions, policy):
    def make():
        return Anything(observation_space=observations, action_space=actions, pay=lambda action: np.random.random())  # noqa: NPY002

    run_dir = run_toy(make, 256, {"policy": policy, "algorithm.lr": 1e-3})["run_dir"]
    tensors, facts = checkpoint(run_dir)
    torch.manual_seed(0)
    for name in (name for name in tensors if name.startswith("default/policy.heads") and name.endswith("weight")):
        tensors[name] = torch.randn_like(tensors[name])  # So short a run would leave one action for every observation.
    safetensors.torch.save_file(tensors, run_dir := "checkpoint", {"format": "1", "run": json.dumps(facts)})
    export(run_dir, "out/policy.onnx")
    assert [path.name for path in Path("out").iterdir()] == ["policy.onnx"]
    assert str(Path(sys.prefix)).encode() not in Path("out/policy.onnx").read_bytes()
    [described] = onnx.load("out/policy.onnx").metadata_props
    assert Spaces.build(json.loads(described.value, parse_constant=pytest.fail)) == (observations, actions)
    observations.seed(0)
    seen, policies = (
        [[observations.sample() for _ in range(5)] for _ in range(8)],
        [load_policy(run_dir) for _ in range(5)],
    )
    feed = pickle.dumps([named("observation", rows) for rows in seen])
    found = pickle.loads(subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=feed))
    assert any(len(np.unique([outputs[name] for outputs in found], axis=0)) > 1 for name in found[0])
    for rows, outputs in zip(seen, found, strict=True):
        expected = named("action", [each.act(row, greedy=True) for each, row in zip(policies, rows, strict=True)])
        assert outputs.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(outputs[name], array, atol=1e-3, strict=True)


@pytest.mark.slow
def test_the_command_lists_the_files_inputs_and_outputs():
    result = command("export", run_toy("FewLegal", 50, where="info")["run_dir"], "--onnx", "p.onnx")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split("\n")[1:4] == [
        "  inputs  observation: float32[batch, 1]",
        "          action_mask: bool[batch, 1400]",
        "  outputs action: int64[batch]",
    ]


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ConfigError, match="pip install onnx onnxscript"):
        export("anywhere", "p.onnx")
