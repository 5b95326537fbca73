"""Algorithms of the user's."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
import pytest
import torch
from pydantic import Field
from support import checkpoint, command, lines, run_toy, summary
from toys import Mixed, Toy

from simmaster import PPO, Algorithm, ConfigError, RunError, load_policy
from simmaster.config.loading import load_config
from simmaster.tools.check import check


class Keyed(PPO):
    weight: Annotated[float, Field(ge=0)] = 1.0
    kind: Literal["l1", "l2"] = "l1"
    sizes: list[int] = [1, 2]
    epochs = 2
    gamma: float = 0.5
    head: torch.nn.Linear
    version: ClassVar[int] = 1

    def setup(self, policy):
        self.head = torch.nn.Linear(policy.feature_size, 1)

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        seen = {"lr": 7, "sizes": sum(self.sizes), "steps": -1}
        return loss + self.head(batch.features).square().mean(), {**metrics, **seen}


def test_its_keys_follow_its_class_and_outrank_the_presets():
    found = check({"env.id": Toy, "simulators.processes": 0}, {"algorithm.name": Keyed})["config"]["algorithm"]
    assert (found["weight"], found["epochs"], found["gamma"], found["lr"]) == (1, 2, 0.5, 1e-3)
    assert not {"head", "version"} & found.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"wieght": 1}, "Did you mean 'algorithm.weight'"),
        ({"weight": -1}, "algorithm.weight must be greater than or equal to 0"),
        ({"weight": [[0, 1], [9, -1]]}, "algorithm.weight must be greater than or equal to 0"),
        ({"kind": "l3"}, "must be 'l1' or 'l2'"),
        ({"gamma": 2}, "less than or equal to 1"),
        ({"name": dict}, "is not a subclass of simmaster.PPO"),
        ({"name": "nowhere:Mine"}, "algorithm.name: there is no module 'nowhere'"),
    ],
)
def test_its_keys_are_validated(changes, message):
    with pytest.raises(ConfigError, match=message):
        load_config({"env.id": "A-v0", "algorithm": {"name": Keyed, **changes}})


def test_schedules_reach_the_loss_and_its_parameters_are_trained_and_saved():
    seen = []

    class Noting(PPO):
        count: int = 0
        spare: torch.nn.Linear | None = None

        def targets(self, steps):
            self.count += 1
            seen.append((self.count, self.weight, self.clip))
            return super().targets(steps)

    class Both(Keyed, Noting):
        pass

    changes = {"name": Both, "count": 10, "weight": [[0, 2], [256, 0]], "clip": [[0, 0.3], [256, 0.1]], "max_lag": 0}
    run_dir = run_toy("Toy", 512, {"algorithm": changes, "env.count": 8, "simulators.groups": 1})["run_dir"]
    np.testing.assert_allclose(seen, [(11, 2, 0.3), (12, 1, 0.2), (13, 0, 0.1), (14, 0, 0.1)])
    last = lines(run_dir, "metrics")[-1]
    assert [last[name] for name in ("sizes", "steps", "loss/steps", "loss/lr")] == [3, 512, -1, 7]
    first, last = (checkpoint(run_dir, name)[0] for name in ("step-000000000000.safetensors", None))
    assert not torch.equal(first["default/algorithm.head.weight"], last["default/algorithm.head.weight"])
    assert last["default/optimizer.algorithm.head.weight.exp_avg"].any()


@pytest.mark.slow
def test_a_file_names_it_and_the_policy_outlives_that_file():
    Path("lab").mkdir()
    Path("lab/mine.py").write_text(
        "from __future__ import annotations\nimport simmaster\n"
        "class Reinforce(simmaster.Algorithm):\n    scale: float\n    def loss(self, policy, batch):\n"
        "        return -self.scale * batch.mean(batch.now.log_prob * (batch.reward - 0.5)), {}\n"
    )
    Path("lab/my.yaml").write_text(
        f"env: {{id: '{Path(__file__).parents[1]}/helpers/toys.py:Offsets', count: 8}}\n"
        "run: {dir: out, steps: 3000}\n"
        "algorithm: {name: 'mine.py:Reinforce', scale: 1e0, lr: 0.01, segment_steps: 8}\n"
    )
    result = command("train", "--config", "lab/my.yaml")
    assert (result.returncode, result.stderr) == (0, "")
    Path("lab/mine.py").unlink()
    assert load_policy("out").act(10, greedy=True) == -1


@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_the_batch_is_nested_as_the_spaces_are_and_its_info_lines_up_with_the_reward(recurrent):
    class Telling(Mixed):
        def pay(self, action):
            self.paid = super().pay(action)
            return self.paid

        def info(self):
            return {"paid": self.paid, "pair": [1, self.paid], "text": "x"} if self.t else {}

    class Looking(PPO):
        def loss(self, policy, batch):
            rows = batch.valid.shape
            assert batch.observation["eye"].shape == (*rows, 16, 16, 1)
            assert batch.action["move"][0].shape == (*rows, 2)
            assert batch.features.shape == (*rows, policy.feature_size)
            assert torch.equal(batch.info["paid"], batch.reward)
            assert torch.equal(batch.info["pair"][..., 1], batch.reward)
            dark = batch.evaluate(policy, {**batch.observation, "eye": batch.observation["eye"] * 0})
            assert not torch.equal(dark.value, batch.now.value)
            return super().loss(policy, batch)

    changes = {"algorithm.name": Looking, "env.info_keys": ["paid", "pair"], "policy.recurrent": recurrent}
    assert run_toy(Telling, 256, changes)["updates"] > 0


def test_targets_may_be_worked_out_from_another_reward():
    class Penalised(PPO):
        def targets(self, steps):
            steps.reward = steps.reward - 2 * (steps.action == 0)
            return super().targets(steps)

    assert run_toy("Offsets", 2500, {"algorithm.name": Penalised})["return_mean"] < 0.1


def test_an_info_key_that_never_comes_is_a_warning_and_one_that_is_no_number_an_error(caplog):
    run_toy("Toy", 100, {"env.info_keys": ["cots"]})
    assert "env.info_keys names ['cots']" in caplog.text
    with pytest.raises(RunError, match=r"at its step 1: the info\['name'\] is 'x'"):
        run_toy("Untidy", 100, {"env.info_keys": ["name"]})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda self, loss, batch: (loss + np.nan, {}), "is not finite: .*Spoilt.loss .*gave nan"),
        (
            lambda self, loss, batch: (batch.now.value, {}),
            r"Spoilt.loss \(.*test_extending.py, line \d+\) .*shape \[1, ",
        ),
        (lambda self, loss, batch: loss, r"Spoilt.loss .*not \(loss, a dict of metrics\)"),
        (lambda self, loss, batch: (loss.detach(), {}), "Spoilt.loss .*no gradient"),
        (lambda self, loss, batch: (loss, {"all": batch.reward}), "Spoilt.loss .*the metric 'all'"),
        (lambda self, loss, batch: (batch.features.exp().add_(1).sum(), {}), "cannot differentiate .*Spoilt.loss"),
        (lambda self, loss, batch: batch.mean(batch.features[..., :1] - batch.reward), "Squeeze a head's output"),
        (lambda self, loss, batch: batch.info["cost"], "'cost' is not in env.info_keys"),
        (lambda self, loss, batch: 1 / 0, "(?s)the learner failed.*in loss.*ZeroDivisionError"),
        (lambda self, loss, batch: setattr(self, "late", torch.nn.Linear(1, 1)) or (loss, {}), "Add them in setup"),
    ],
)
def test_a_bad_loss_is_named_and_leaves_a_finite_checkpoint(spoil, message):
    class Spoilt(PPO):
        def loss(self, policy, batch):
            return spoil(self, super().loss(policy, batch)[0], batch)

    with pytest.raises(RunError, match=message):
        run_toy("Toy", 10_000, {"algorithm.name": Spoilt, "run.dir": "out"})
    tensors, facts = checkpoint("out")
    assert (summary("out")["status"], facts["steps"] > 0) == ("failed", True)
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize(
    ("base", "methods", "message"),
    [
        (PPO, {"setup": lambda self, policy: policy.add_module("a", torch.nn.Linear(1, 1))}, "changed the policy"),
        (Algorithm, {}, r"needs the method loss\(self, policy, batch\)"),
        (PPO, {"__init__": lambda self: None}, "building Mine failed"),
        (PPO, {"setup": lambda self, policy: policy.size}, "(?s)building Mine failed.*no attribute 'size'"),
        (PPO, {"setup": lambda self, policy: self.add_module("a", torch.nn.LazyLinear(1))}, "has a lazy module"),
    ],
)
def test_an_algorithm_that_cannot_be_built_is_refused_before_the_run(base, methods, message):
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 100, {"algorithm.name": type("Mine", (base,), methods), "run.dir": "out"})
    assert not Path("out").exists()
