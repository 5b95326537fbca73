"""The torch code is the definition. On generated policies and batches, the kernels must compute what it does."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from strategies import any_space
from torch import nn

from simmaster import PPO, RunError
from simmaster.algorithms.impala import Impala
from simmaster.config.schema import PolicyConfig
from simmaster.kernels.loading import Kernels
from simmaster.learn.learner import Learner
from simmaster.learn.threads import torch_for_run
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.cpu.repeats import distinct_windows
from simmaster.policy.predictor import Predictor
from simmaster.policy.tensors import to_device
from simmaster.segments import Segments
from simmaster.spaces.description import Spaces, elements
from simmaster.spaces.layout import Layout
from simmaster.spaces.leaves import ROOT, choices, leaves
from simmaster.spaces.nests import map_arrays

TIME, SEGMENTS = 6, 5
VECTORS = Spaces(spaces.Box(-5, 5, (3,)), spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([3, 2])]))
PRIVILEGED = Spaces(
    spaces.Dict(seen=spaces.Discrete(4), secret=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(3)),
    spaces.Discrete(3),
)
IMAGES = Spaces(spaces.Box(0, 255, (20, 20, 2), np.uint8), spaces.Discrete(4))


@pytest.fixture(scope="module")
def kernels():
    with closing(Kernels()) as kernels, torch_for_run(0):
        yield kernels


def own_network(space):
    return nn.Sequential(nn.Linear(3, 7), nn.LayerNorm(7), nn.ELU())


class Auxiliary(PPO):
    def setup(self, policy):
        self.head = nn.Linear(policy.feature_size, 1)

    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        error = batch.mean((self.head(batch.features).squeeze(-1) - batch.reward).square())
        return loss + error, {**metrics, "error": error}


class GradientPenalty(PPO):
    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        gradients = torch.autograd.grad(loss, list(policy.parameters()), create_graph=True)
        return loss + sum(each.square().sum() for each in gradients), metrics


class NoCritic(PPO):
    def loss(self, policy, batch):
        return -batch.mean(batch.now.log_prob * batch.advantage), {}


class NoEntropy(PPO):
    def loss(self, policy, batch):
        return batch.mean((batch.now.value - batch.returns).square() - batch.now.log_prob * batch.advantage), {}


class BatchedGradients(PPO):
    def loss(self, policy, batch):
        now = (batch.now.value + batch.now.log_prob).flatten()
        [rows] = torch.autograd.grad(now, policy.value_head.weight, torch.eye(len(now)), True, is_grads_batched=True)
        return super().loss(policy, batch)[0], {"jacobian": rows.norm()}


class PenalisesTheEncodersGradient(PPO):
    def setup(self, policy):
        def keep(layer, inputs, output):
            vars(self)["encoded"] = output
            output.register_hook(lambda gradient: None if gradient is None else gradient / 2)

        policy.actor.encoder.module[0].register_forward_hook(keep)

    def loss(self, policy, batch):
        [gradient] = torch.autograd.grad(batch.now.value.sum(), self.encoded, create_graph=True)
        return super().loss(policy, batch)[0] + gradient.square().mean(), {}


class WritesToItsBatch(PPO):
    def loss(self, policy, batch):
        loss, metrics = super().loss(policy, batch)
        batch.state.zero_()
        return loss + batch.features.clone().mul_(0.1).mean(), metrics


class OwnTargets(PPO):
    def targets(self, steps):
        self.clip = 0.05
        return steps.reward.double().T.contiguous().T, steps.reward + 1


class FrozenCritic(PPO):
    def setup(self, policy):
        policy.value_head.requires_grad_(False)


class SwapsAnActivation(PPO):
    def setup(self, policy):
        policy.actor.encoder.mlp[1] = nn.ELU()


class PatchesAMethod(PPO):
    def setup(self, policy):
        policy.value_head.forward = lambda features: features[:, :1] * 2


class TiesTheTowers(PPO):
    def setup(self, policy):
        policy.critic = policy.actor


class WrapsAHead(PPO):
    def setup(self, policy):
        policy.heads[0].mean = nn.Sequential(policy.heads[0].mean, nn.Tanh())


class SharesOneDeviation(PPO):
    def setup(self, policy):
        policy.heads[0].log_std = nn.Parameter(torch.zeros(1))


class DropsABias(PPO):
    def setup(self, policy):
        policy.actor.encoder.mlp[0].bias = None


class HooksALayer(PPO):
    def setup(self, policy):
        policy.actor.encoder.mlp[0].register_forward_hook(lambda layer, inputs, output: output * 2)


class HooksAGradient(PPO):
    def setup(self, policy):
        policy.value_head.weight.register_hook(torch.neg)


class LearnsItsEntropyCoefficient(PPO):
    def setup(self, policy):
        self.log_coefficient = nn.Parameter(torch.zeros(()))
        vars(self)["entropy_coef"] = self.log_coefficient


def observations(space, rows):
    layout = Layout(space, "observation")
    arrays = layout.zeros(rows)
    for row in range(rows):
        layout.write(arrays, row, space.sample())
    if "/action_mask" in arrays:
        arrays["/action_mask"][:, 0] = 1
    return arrays


def masks(space, rng, rows):
    """Random masks, which allow each choice's first value."""
    counts = [n for leaf in leaves(space) if (found := choices(leaf.space)) for n in found.count.ravel().tolist()]
    if not counts:
        return None
    mask = rng.random((rows, sum(counts))) < 0.6
    mask[:, np.cumsum(counts) - counts] = True
    return mask


def trained_policy(both, keys):
    """A policy whose weights and statistics are all far from their first values."""
    torch.manual_seed(0)
    both.observation.seed(0)
    policy = ActorCritic(both, PolicyConfig(**keys))
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += torch.randn_like(parameter) * 0.3 / parameter[0].numel() ** 0.5
    policy.observe(to_device(observations(both.observation, 12), policy.device))
    policy.returns.update(torch.tensor([1.0, 4.0, 8.0]))
    return policy


def play(policy, rng, masked):
    """A batch with episodes' ends and padding, from a policy far enough from this one that some ratios are clipped."""
    rows, both = TIME * SEGMENTS, policy.spaces
    observation, mask = observations(both.observation, rows), masks(both.action, rng, rows) if masked else None
    state = rng.normal(size=(rows, policy.state_size)).astype(np.float32)
    prediction = policy.predict(observation, state, mask, rng)
    columns = {
        "observation": observation,
        "action": prediction.action,
        "action_mask": mask,
        "log_prob": prediction.log_prob + rng.normal(0, 0.2, rows).astype(np.float32),
        "value": prediction.value,
        "next_value": np.roll(prediction.value, -SEGMENTS),
        "version": np.zeros(rows, np.int64),
        "reward": rng.normal(size=rows).astype(np.float32),
        "first": rng.random(rows) < 0.2,
        "terminated": rng.random(rows) < 0.1,
        "truncated": rng.random(rows) < 0.1,
        "info": {},
    }
    columns = map_arrays(lambda column: column.reshape(TIME, SEGMENTS, *column.shape[1:]), columns)
    valid = np.arange(TIME)[:, None] < np.array([TIME, TIME, 2, TIME, 5])
    return Segments(**columns, valid=valid, state=state[:SEGMENTS])


def twins(both, keys, kind, kernels, **settings):
    """A learner in plain torch, and one that has the kernels."""
    learners = []
    for path in (None, kernels):
        policy = trained_policy(both, keys)
        algorithm = kind(kind._keys(**{"epochs": 2, "minibatch_size": 12, "lr": 1e-3, "adam_epsilon": 1e-3} | settings))
        algorithm.setup(policy)
        learners.append(Learner(policy, algorithm, np.random.default_rng(0), path))
    return learners


def assert_same_updates(plain, fused, masked=True):
    rng = np.random.default_rng(1)
    for _ in range(2):
        batch = play(plain.policy, rng, masked)
        expected, found = (learner.update(copy.deepcopy(batch)) for learner in (plain, fused))
        assert list(found) == list(expected)
        assert found == pytest.approx(expected, rel=2e-3, abs=2e-4)
        torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=2e-3, atol=2e-5)


def assert_same_acting(policy, kernels, masked):
    rng, both, rows = np.random.default_rng(2), policy.spaces, 7
    plain, fused = (Predictor(policy, np.random.default_rng(0), kernels=path) for path in (None, kernels))
    for version in range(2):
        observation, state = (
            observations(both.observation, rows),
            rng.normal(size=(rows, policy.state_size)).astype("f4"),
        )
        mask = masks(both.action, rng, rows) if masked else None
        map_arrays(lambda array: array.setflags(write=False), (observation, mask))  # As they come from the wire.
        ours = fused.predict(observation, state, mask), fused.value(observation, state)
        observation, mask = map_arrays(np.copy, (observation, mask))
        theirs = plain.predict(observation, state, mask), plain.value(observation, state)
        as_tensors = (map_arrays(lambda array: torch.tensor(array.copy()), each) for each in (ours, theirs))
        torch.testing.assert_close(*as_tensors, rtol=1e-3, atol=1e-4)
        policy.observe(to_device(observation, policy.device))
        policy.returns.update(torch.tensor([-3.0]))
        for predictor in (plain, fused):
            predictor.load(
                version + 1, [each * 0.9 if each.dim() == 2 else each for each in policy.state_dict().values()]
            )
    return fused


mlps = st.fixed_dictionaries(
    {
        "network": st.just("mlp"),
        "network_kwargs": st.fixed_dictionaries(
            {
                "hidden": st.lists(st.sampled_from([1, 3, 16, 37]), max_size=3),
                "activation": st.sampled_from(["tanh", "relu", "elu"]),
            }
        ),
        "share_network": st.booleans(),
        "normalize_observations": st.booleans(),
        "observation_clip_range": st.sampled_from([0.5, 10.0]),
        "recurrent": st.sampled_from(["none", "gru", "lstm"]),
        "recurrent_size": st.sampled_from([1, 5, 24]),
    }
)


@settings(max_examples=60)
@given(any_space(), any_space(), mlps, st.booleans())
def test_acting_is_torchs_for_any_spaces_and_widths(kernels, observation, action, keys, masked):
    assume(elements(action) < 100)  # A larger head is left to torch, and some whole number would be rounded at a tie.
    predictor = assert_same_acting(trained_policy(Spaces(observation, action), keys), kernels, masked)
    assert predictor._fused.flat.fuses_encoders


# With hundreds of numbers in an action, or raw bytes as inputs, a ratio would turn rounding into a large difference.
@settings(max_examples=50, phases=[Phase.generate])
@given(
    any_space(),
    any_space().filter(lambda space: spaces.flatdim(space) < 60),
    mlps,
    st.booleans(),
    st.sampled_from([PPO, PPO, Auxiliary]),
)
def test_whole_updates_are_torchs_for_any_spaces_and_widths(kernels, observation, action, keys, masked, kind):
    plain, fused = twins(Spaces(observation, action), keys | {"normalize_observations": True}, kind, kernels)
    assert_same_updates(plain, fused, masked)
    assert fused.path == ("kernels" if kind is PPO else "kernels and torch")


POLICIES = {
    "mlp": (VECTORS, {}),
    "lstm": (VECTORS, {"recurrent": "lstm", "recurrent_size": 6}),
    "wider critic": (VECTORS, {"network_kwargs": {"hidden": [5], "critic_hidden": [9, 12]}}),
    "own": (VECTORS, {"network": own_network}),
    "own gru": (VECTORS, {"network": own_network, "recurrent": "gru", "recurrent_size": 6}),
    "privileged": (PRIVILEGED, {"critic_only": ["secret"], "recurrent": "gru", "recurrent_size": 6}),
    "cnn": (IMAGES, {"network_kwargs": {"features": 8}}),
    "cnn gru": (IMAGES, {"network_kwargs": {"features": 8}, "recurrent": "gru", "recurrent_size": 6}),
}


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_acting_is_torchs_whoever_runs_the_encoder(kernels, name):
    predictor = assert_same_acting(trained_policy(*POLICIES[name]), kernels, masked=True)
    assert predictor._fused.flat.fuses_encoders == (name in ("mlp", "lstm", "wider critic", "privileged"))


@pytest.mark.parametrize(
    "kind", [PPO, Impala, Auxiliary, GradientPenalty, NoCritic, NoEntropy, BatchedGradients, WritesToItsBatch]
)
@pytest.mark.parametrize("name", POLICIES)
def test_any_loss_gets_torchs_gradients(kernels, name, kind):
    plain, fused = twins(*POLICIES[name], kind, kernels)
    assert_same_updates(plain, fused)
    assert fused.path.startswith("kernels")


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (OwnTargets, "kernels"),
        (FrozenCritic, "kernels and torch"),
        (SwapsAnActivation, "kernels and torch"),
        (HooksAGradient, "torch"),
        (WrapsAHead, "torch"),
        (SharesOneDeviation, "torch"),
        (DropsABias, "kernels and torch"),
        (LearnsItsEntropyCoefficient, "kernels and torch"),
        (PatchesAMethod, "torch"),
        (TiesTheTowers, "torch"),
        (HooksALayer, "torch"),
    ],
)
def test_what_an_algorithm_changes_is_obeyed(kernels, kind, path):
    plain, fused = twins(VECTORS, {}, kind, kernels)
    assert_same_updates(plain, fused)
    assert_same_acting(plain.policy, kernels, masked=True)
    assert fused.path == path


def test_a_loss_can_differentiate_by_an_activation_of_the_users_network(kernels):
    policy = trained_policy(*POLICIES["own gru"])
    learners = twins(*POLICIES["own gru"], PenalisesTheEncodersGradient, kernels)
    batch = play(policy, np.random.default_rng(0), masked=True)
    expected, found = (learner.update(copy.deepcopy(batch)) for learner in learners)
    assert found == pytest.approx(expected, rel=2e-3, abs=2e-4)
    assert learners[1].path == "kernels and torch"


def test_a_whole_update_is_torchs_with_a_critic_of_other_widths(kernels):
    plain, fused = twins(*POLICIES["wider critic"], PPO, kernels)
    assert_same_updates(plain, fused)
    assert (fused.path, [tower.features for tower in fused.policy.towers]) == ("kernels", [5, 12])


def test_an_update_of_many_calls_is_torchs_with_schedules_and_an_adaptive_rate(kernels, monkeypatch):
    monkeypatch.setattr("simmaster.learn.fused._STEPS_A_CALL", 3)
    schedules = {"clip": [[0, 0.3], [30, 0.1]], "max_grad_norm": [[0, 100], [30, 0.1]], "kl_target": 1e-4}
    assert_same_updates(*twins(VECTORS, {}, PPO, kernels, epochs=4, **schedules))


@pytest.mark.parametrize(
    ("limit", "value", "path"),
    [
        ("flat._MOST_PRODUCTS", 10_000, "kernels and torch"),
        ("flat._MOST_PRODUCTS", 10, "torch"),
        ("evaluation._MOST_INPUTS", 10, "kernels and torch"),
    ],
)
def test_a_very_large_update_is_left_to_torch_in_part_or_whole(kernels, monkeypatch, limit, value, path):
    monkeypatch.setattr(f"simmaster.policy.fused.{limit}", value)
    plain, fused = twins(VECTORS, {}, PPO, kernels)
    assert_same_updates(plain, fused)
    assert fused.path == path


@pytest.mark.parametrize("both", [VECTORS, PRIVILEGED])
def test_a_minibatch_in_pieces_is_torchs_on_any_number_of_threads(kernels, monkeypatch, both):
    monkeypatch.setattr("simmaster.learn.fused._PIECE_ROWS", 4)
    monkeypatch.setattr("simmaster.policy.fused.flat._MOST_PRODUCTS", 60_000)
    weights = []
    for threads in (1, 3):
        monkeypatch.setattr("simmaster.learn.fused.ThreadPoolExecutor", lambda _, n=threads: ThreadPoolExecutor(n))
        plain, fused = twins(both, {}, PPO, kernels, minibatch_size=25)
        assert_same_updates(plain, fused)
        assert fused._fused._in_pieces
        weights.append(fused.policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_each_path_goes_on_from_the_others_checkpoint(kernels):
    plain, fused = twins(VECTORS, {"recurrent": "gru"}, PPO, kernels)
    batch = play(plain.policy, np.random.default_rng(0), masked=False)
    for source, target in [(plain, fused), (fused, plain)]:
        source.update(batch)
        target.load_state_dict(source.state_dict())
        target._rng = copy.deepcopy(source._rng)
        assert_same_updates(plain, fused)


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_a_nan_stops_the_update_before_it_reaches_a_weight(kernels, activation):
    for learner in twins(VECTORS, {"network_kwargs": {"activation": activation}}, PPO, kernels, minibatch_size=99):
        batch, before = play(learner.policy, np.random.default_rng(0), False), copy.deepcopy(learner.policy.actor)
        batch.observation[ROOT][0, 0, 0] = np.nan
        with pytest.raises(RunError, match=r"update 1 is not finite: PPO.loss gave nan, policy_loss nan"):
            learner.update(batch)
        torch.testing.assert_close(learner.policy.actor.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_an_action_outside_its_space_is_an_error_and_not_a_stray_read(kernels):
    _, fused = twins(VECTORS, {}, PPO, kernels)
    batch = play(fused.policy, np.random.default_rng(0), masked=False)
    batch.action["/#1"][0, 0, 0] = 3
    with pytest.raises(IndexError, match="outside its space"):
        fused.update(batch)


@given(
    st.sampled_from([(np.uint8, 4), (np.uint8, 3), (np.int32, 1), (np.float32, 4), (np.float32, 3)]),
    st.tuples(st.integers(1, 4), st.integers(3, 9), st.integers(3, 9)),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_each_place_gets_its_own_window_and_nearly_all_equal_ones_are_shared(kernels, pixel, shape, side, stride):
    from simmaster.policy.fused.encoding import find_windows

    maps = (np.random.default_rng(0).random((*shape, pixel[1])) < 0.02).astype(pixel[0])
    found, expected = find_windows(maps, side, stride), distinct_windows(maps, side, stride)
    np.testing.assert_array_equal(found.contents[found.ids], expected.contents[expected.ids], strict=True)
    assert len(found.contents) <= 2 * len(np.unique(found.contents, axis=0))


def test_a_cnn_that_skips_repeated_windows_learns_as_in_torch(kernels, monkeypatch):
    monkeypatch.setattr("simmaster.policy.cpu.repeats._is_promising", lambda pixels: True)
    monkeypatch.setattr("simmaster.policy.cpu.repeats._LARGEST_SHARE", 1)
    assert_same_updates(*twins(Spaces(spaces.Box(0, 255, (20, 20, 4), np.uint8), IMAGES.action), {}, PPO, kernels))


def test_tanh_is_within_float32s_rounding(kernels):
    from simmaster.kernels.layers import tanh

    x = np.float32([*np.linspace(-12, 12, 4001), *np.logspace(-30, 30, 200), np.inf, -np.inf])
    np.testing.assert_allclose([tanh.py_func(each) for each in x], np.tanh(x.astype(np.float64)), rtol=4e-7)
