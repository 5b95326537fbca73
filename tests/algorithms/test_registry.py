"""Shipping an algorithm takes its own file, its keys and one line in the registry."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest

import simmaster
from simmaster.config.algorithms import shipped_keys
from simmaster.config.registry import ALGORITHMS

KEYS = """

class ReinforceNeeds(OnPolicyNeeds):
    presets = {"discrete": {"segment_steps": 4}}
    unsupported = {"master": ""}


class ReinforceConfig(OnPolicyConfig):
    _needs: ClassVar = ReinforceNeeds

    name: AlgorithmName = "reinforce"
    weight: Coefficient = 1.0
"""
FILE = """
from simmaster.algorithms.algorithm import Algorithm
from simmaster.config.algorithms import ReinforceConfig


class Reinforce(Algorithm):
    _keys = ReinforceConfig

    def loss(self, policy, batch):
        loss = -self.weight * batch.mean(batch.now.log_prob * batch.advantage * batch.return_scale)
        loss, metrics = self.actor_critic_loss(batch, loss, batch.returns)
        return loss, {**metrics, "weight": self.weight}
"""
LINE = '    "reinforce": Shipped("config.algorithms:ReinforceConfig", "algorithms.reinforce:Reinforce"),\n'


def test_a_file_its_keys_and_a_line_make_an_algorithm_that_trains_by_name():
    copy = Path(shutil.copytree(Path(simmaster.__file__).parent, "simmaster"))
    (copy / "algorithms/reinforce.py").write_text(FILE)
    with (copy / "config/algorithms.py").open("a") as keys:
        keys.write(KEYS)
    registry = copy / "config/registry.py"
    registry.write_text(registry.read_text().replace("ALGORITHMS = {\n", f"ALGORITHMS = {{\n{LINE}"))
    command = [sys.executable, "-m", "simmaster", "train", "env.id=CartPole-v1", "algorithm.name=reinforce"]

    subprocess.run(
        [*command, "algorithm.weight=2", "run.steps=256", "run.dir=out", "simulators.processes=0"], check=True
    )
    last = json.loads(Path("out/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["weight"], last["updates"]) == (2, 2)  # Its preset makes batches of 32 × 4 steps.
    refusal = subprocess.run([*command, "master.class=simmaster:TrainingMaster"], capture_output=True, text=True)
    assert "reinforce cannot be used with master" in refusal.stderr


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_keys_have_no_public_attribute_that_a_users_key_could_hide(name):
    assert {each for each in dir(shipped_keys(name)) if not each.startswith("_")} <= set(dir(pydantic.BaseModel))
