"""A whole policy of the user's gets all that ours does, and its mistakes are named before training."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from own import Laplace, Plain, Remembering, own
from support import onnx_runner, run_toy
from torch import nn
from toys import Cue, toy

import simmaster
from simmaster import ConfigError, evaluate, load_policy, make_policy
from simmaster.tools.check import check

EXAMPLE = Path(__file__).parents[2] / "examples" / "attention_policy.py"
SEEN = spaces.Box(-1, 1, (3,))


@pytest.mark.slow
def test_a_recurrent_policy_with_masks_learns_resumes_and_plays_as_it_trained(learned):
    settings = {"policy.class": own("Remembering"), "policy.kwargs.width": 12, "algorithm.gamma": 0.5, "run.dir": "out"}
    first = run_toy("Cue", 300, settings)
    second = run_toy("Cue", 100_000, settings | {"run.stop_at_return": 1.95})
    assert (first["return_mean"] < 1.5, second["stop_reason"], learned[0].state.shape[1]) == (
        True,
        "stop_at_return",
        12,
    )
    assert evaluate("out", greedy=True)["return_mean"] == 2
    policy, run = load_policy("out"), onnx_runner("out")
    state, mask = np.zeros((2, 12), np.float32), np.array([[True, True, False]] * 2)
    for turn, cue in enumerate(np.float32([[[-1], [1]], [[0], [0]]])):
        seen = {"cue": cue, "turn": np.full(2, turn)}
        outputs = run(
            {**{f"observation.{key}": each for key, each in seen.items()}, "action_mask": mask, "state": state}
        )
        assert outputs["action"].tolist() == policy.act_batch(seen, True, mask).tolist() == [0, 1]
        state = outputs["next_state"]


def test_a_segment_is_scored_as_it_was_played_and_its_features_reach_the_loss():
    class Watching(simmaster.PPO):
        def loss(self, policy, batch):
            assert batch.features["memory"].shape == (*batch.valid.shape, 16)
            gaps.append((batch.now.log_prob - batch.log_prob)[batch.valid].abs().max().item())
            return super().loss(policy, batch)

    gaps = []
    settings = {"algorithm.max_lag": 0, "algorithm.epochs": 1, "algorithm.segment_steps": 5, "algorithm.lr": 0.1}
    run_toy("Cue", 400, {"policy.class": Remembering, "algorithm.name": Watching, **settings})
    assert len(gaps) > 5
    assert max(gaps) < 1e-5


def test_it_may_build_the_configured_distribution_for_a_box():
    settings = {"policy.class": own("Plain"), "policy.distribution": "beta", "run.dir": "out"}
    run_toy("Pendulum-v1", 300, settings)
    policy = load_policy("out")
    assert "head.concentrations.weight" in policy.get_weights()
    assert policy.action_space.contains(policy.act([1, 0, 0]))
    assert make_policy(policy.observation_space, policy.action_space, **policy.policy_keys).module.feature_size == 8


def test_dropout_is_off_and_batch_norm_follows_the_data():
    class Layered(Plain):
        def setup(self):
            super().setup()
            self.trunk.extend([nn.Dropout(0.5), nn.BatchNorm1d(8)])

    run_toy("Toy", 300, {"policy.class": Layered, "run.dir": "out"})
    with pytest.raises(ConfigError, match=r"policy\.class was a Python object"):
        load_policy("out")
    policy = load_policy("out", overrides={"policy.class": Layered})
    assert policy.get_weights()["trunk.3.running_mean"].any()
    assert policy.value([1]) == policy.value([1])


@pytest.mark.slow
def test_the_example_solves_what_independent_choices_cannot_and_resumes_and_exports():
    import onnxruntime

    task = {"env.id": f"{EXAMPLE}:Chests", "simulators.processes": 0, "run.steps": 60_000, "run.stop_at_return": 0.95}
    assert simmaster.train(task)["return_mean"] < 0.45  # Always trying one chest finds 0.32 of the treasures.
    task |= {"policy.class": f"{EXAMPLE}:Burglar", "run.dir": "out"}
    assert simmaster.train(task, {"run.steps": 3000})["stop_reason"] == "steps"
    assert simmaster.train(task)["stop_reason"] == "stop_at_return"
    assert evaluate("out", episodes=100)["return_mean"] > 0.85

    simmaster.export("out", "burglar.onnx", sample=True)
    colours, present, rows = np.array([3, 0, 4, 1, 2]), np.int8([1, 1, 1, 0, 0]), 3000
    seen = {"colours": np.eye(5, dtype=np.int8)[colours] * present[:, None], "present": present}
    inputs = {f"observation.{key}": each for key, each in seen.items()} | {"action_mask": np.r_[present, [1] * 5] > 0}
    chest, key = onnxruntime.InferenceSession("burglar.onnx").run(
        None, {name: each[None].repeat(rows, 0) for name, each in inputs.items()}
    )
    assert (key == colours[chest]).mean() > 0.95
    expected = load_policy("out").probabilities(seen, {"chest": present})
    assert expected["chest"][:3].min() > 0.1
    for name, sampled in {"chest": chest, "key": key}.items():
        np.testing.assert_allclose(np.bincount(sampled, minlength=5) / rows, expected[name], atol=0.05)


def changing(base, method, change):
    """A subclass named Mine, whose method's results pass through `change`."""
    return type("Mine", (base,), {method: lambda self, *given: change(*getattr(base, method)(self, *given))})


class SamplesByItself(Laplace):
    def sample(self, features, noise):
        return super().sample(features, torch.randn_like(noise))


class ForgetsItsFeatures(Plain):
    def score(self, features, action, mask):
        return super().score(features * 0, action, mask)


class MixesRows(Plain):
    def encode(self, observation, state):
        return super().encode(observation - observation.mean(0), state)


class IgnoresTheMask(Plain):
    def sample(self, features, noise, mask):
        return self.head.sample(features, noise)

    def score(self, features, action, mask):
        return self.head.score(features, action)


class TakesOurName(Plain):
    def setup(self):
        self.score = nn.Linear(3, 1)


class HoldsRandomNumbers(Plain):
    def setup(self):
        super().setup()
        self.offset = torch.randn(1)

    def encode(self, observation, state):
        return super().encode(observation + self.offset, state)


class KeepsLayersInAList(Plain):
    def setup(self):
        super().setup()
        self.layers = [nn.Linear(1, 1)]

    def encode(self, observation, state):
        return super().encode(self.layers[0](observation), state)


class IgnoresItsNoise(Laplace):
    def sample(self, features, noise):
        return super().sample(features, noise * 0)


class Unfinished(simmaster.Policy):
    def setup(self): ...
    def encode(self, observation, state): ...


MISTAKES = {
    "class": [
        (changing(Plain, "encode", lambda f, v, s: (f, v[:, None], s)), r"Mine.encode gave the value .*\[11, 1\], not"),
        (
            changing(Plain, "encode", lambda f, v, s: (f, v)),
            r"Mine.encode returned 2 values, not \(features, value, st",
        ),
        (changing(Plain, "encode", lambda f, v, s: (f.T, v, s)), "Mine.encode gave the features"),
        (changing(Plain, "encode", lambda f, v, s: (f, v, f)), r"Mine.encode gave the state .*self\.state_size"),
        (changing(Plain, "sample", lambda a, p: (a.float(), p)), r"Mine.sample gave the action .*, not int64\[11\]"),
        (changing(Plain, "score", lambda p, e: (p, e.mean())), r"Mine.score gave the entropy .*float32\[\], not"),
        (changing(Plain, "score", lambda p, e: (p.detach(), e)), "Mine gives a log-probability with no gradient"),
        (changing(Plain, "score", lambda p, e: 1 / 0), "(?s)Mine.score failed .*ZeroDivisionError"),
        (ForgetsItsFeatures, "ForgetsItsFeatures gives its own sample the log-probability .* when it acts, but"),
        (MixesRows, "MixesRows gives its own sample the log-probability"),
        (TakesOurName, r"(?s)TakesOurName.setup.*self\.score is one of simmaster\.Policy's own"),
        (HoldsRandomNumbers, "HoldsRandomNumbers holds random numbers"),
        (KeepsLayersInAList, r"KeepsLayersInAList holds random numbers .*nn\.ModuleList"),
        (Unfinished, r"Unfinished must define sample\(self, features, noise, mask\) and score"),
        (nn.Linear, "Linear is not a subclass of simmaster.Policy"),
    ],
    "distribution": [
        (changing(Laplace, "score", lambda p, e: (p[:, None], e)), r"Mine.sample gave the log_prob .*Sum over"),
        (changing(Laplace, "sample", lambda a, p: (a[:, 0], p)), r"Mine.sample gave the action .*not float32\[11, 1\]"),
        (changing(Laplace, "sample", lambda a, p: (a.tanh(), p)), "Mine gives its own sample the log-probability"),
        (IgnoresItsNoise, "IgnoresItsNoise samples the same actions whatever the noise"),
        (SamplesByItself, "SamplesByItself samples different actions from the same noise"),
    ],
}


@pytest.mark.parametrize(("key", "code", "message"), [(key, *each) for key in MISTAKES for each in MISTAKES[key]])
def test_a_mistake_is_named_at_the_start_of_training(key, code, message):
    with pytest.raises(ConfigError) as caught:
        run_toy("Toy" if key == "class" else "Pendulum-v1", 100, {f"policy.{key}": code, "run.dir": "out"})
    assert str(caught.value).startswith(f"policy.{key}: ")
    assert re.search(message, str(caught.value))
    assert not Path("out", "config.yaml").exists()


def test_check_names_a_mistake_and_lists_a_sound_policys_layers():
    with pytest.raises(ConfigError, match=r"policy\.class: ForgetsItsFeatures gives its own sample"):
        check({"env.id": toy("Toy"), "policy.class": ForgetsItsFeatures}, {})
    network = check({"env.id": toy("Toy"), "policy.class": own("Plain")}, {})["network"]
    assert network["summary"].startswith("own.py:Plain on cpu")
    assert network["layers"] == {"trunk": ["dense 1→8"], "head": ["dense 8→2"], "critic": ["dense 8→1"]}


def test_an_illegal_action_is_named_and_never_reaches_the_environment():
    class Strict(Cue):
        observation_space = spaces.Box(-1, 1, (1,))

        def observe(self):
            return super().observe()["cue"]

    with pytest.raises(
        simmaster.errors.SimmasterError, match=r"policy\.class: IgnoresTheMask chose an action that its mask"
    ):
        run_toy(Strict, 300, {"policy.class": IgnoresTheMask})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"class_": Plain, "recurrent": "gru"}, "policy.recurrent is for the built-in policy"),
        ({"class_": Plain, "network_kwargs": {"width": 3}}, "Its arguments go in `kwargs`"),
        ({"class_": Plain, "kwargs": {"depth": 3}}, r"(?s)Plain.setup\(\*\*policy.kwargs\) failed.*'depth'"),
        ({"kwargs": {"hidden": [3]}}, "policy.kwargs is for `class`, which is not set"),
    ],
)
def test_a_key_that_the_policy_would_ignore_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        make_policy(SEEN, spaces.Discrete(2), **keys)


def test_a_distribution_gets_its_arguments():
    class Wide(Laplace):
        def setup(self, features, size, spread):
            super().setup(features, size)
            self.log_scale.data.fill_(spread)

    assert (
        make_policy(SEEN, SEEN, distribution=Wide, distribution_kwargs={"spread": 2}).module.heads[0].log_scale[0] == 2
    )
    with pytest.raises(ConfigError, match=r"It takes no 'spred'\. Did you mean 'spread'"):
        make_policy(SEEN, SEEN, distribution=Wide, distribution_kwargs={"spred": 2})
