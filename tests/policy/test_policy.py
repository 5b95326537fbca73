import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal

from simmaster import ConfigError
from simmaster.config.schema import PolicyConfig
from simmaster.policy.choices import resolve_policy
from simmaster.policy.heads import build_head
from simmaster.policy.networks import Dense
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.policy import Policy
from simmaster.wire.layout import ROOT
from simmaster.wire.spaces import Spaces


def sample(head, rows, mask=None):
    torch.manual_seed(0)
    features = 100 * torch.randn(1, 4).expand(rows, 4)
    action, log_prob = head.sample(features, mask, torch.from_numpy(head.noise(np.random.default_rng(0), rows)))
    again, entropy = head.score(features, mask, action)
    torch.testing.assert_close(again, log_prob, atol=1e-4, rtol=0)
    return features, action[ROOT], log_prob, entropy


@pytest.mark.parametrize("legal", [[1, 1, 1, 1], [0, 1, 0, 1]])
def test_discrete_samples_follow_their_probabilities_and_the_mask(legal):
    head, mask = build_head(4, spaces.Discrete(4)), torch.tensor(legal).bool()
    features, action, log_prob, entropy = sample(head, 20_000, mask.expand(20_000, 4))
    reference = Categorical(head.logits(features[0]).softmax(0) * mask)
    assert mask[action].all()
    torch.testing.assert_close(action.bincount(minlength=4) / 20_000, reference.probs, atol=0.015, rtol=0)
    torch.testing.assert_close(log_prob, reference.log_prob(action))
    torch.testing.assert_close(entropy[0], reference.entropy())


def test_continuous_samples_are_gaussian():
    head = build_head(4, spaces.Box(-1, 1, (2,)))
    head.log_std.data = torch.tensor([-1.0, 0.5])
    features, action, log_prob, entropy = sample(head, 20_000)
    reference = Normal(head.mean(features[0]), head.log_std.exp())
    torch.testing.assert_close(action.std(0), reference.stddev, atol=0, rtol=0.03)
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(1), atol=1e-4, rtol=0)
    torch.testing.assert_close(entropy[0], reference.entropy().sum())


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(0, 1000, (3,)), [0, 500, 750]),
        (spaces.Box(np.float32([-np.inf, 5, 2]), np.float32([np.inf, np.inf, 2])), [-9, 5, 2]),
        (spaces.Box(-3e38, 3e38, (3,)), [-9, 0, 0.5]),
        (spaces.Box(0.1, 0.3, (3,), np.float64), [0.1, 0.2, 0.25]),
        (spaces.Box(0, 4, (3, 1), np.int8), [[0], [2], [3]]),
    ],
)
def test_samples_decode_into_the_box(space, expected):
    [action] = build_head(4, space).decode({ROOT: torch.tensor([[-9, 0, 0.5]])})[ROOT].numpy().astype(space.dtype)
    assert space.contains(action)
    np.testing.assert_allclose(action, expected)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5))
def test_merged_statistics_are_those_of_all_the_data(sizes):
    data = 1e9 + torch.from_numpy(np.random.default_rng(0).normal(size=(sum(sizes), 2)))
    normalizer = Normalizer((2,), floor=0.5)
    for part in data.split(sizes):
        normalizer.update(part)
    expected = (data - data.mean(0)) / (data.var(0, correction=0) + 0.5).sqrt()
    torch.testing.assert_close(normalizer(data), expected.float(), atol=1e-4, rtol=0)


def test_dense_is_a_matrix_product():
    dense, maps = Dense(3, 5, (4, 2)), torch.randn(6, 3, 4, 2)
    torch.testing.assert_close(dense(maps), maps.flatten(1) @ dense.weight.flatten(1).T + dense.bias)


def test_the_nature_network_has_its_published_size():
    policy = Policy(Spaces(spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(6)), PolicyConfig())
    layers = [8 * 8 * 4 * 32 + 32, 4 * 4 * 32 * 64 + 64, 3 * 3 * 64 * 64 + 64, 3136 * 512 + 512, 513 * (6 + 1)]
    assert sum(parameter.numel() for parameter in policy.parameters()) == sum(layers)


@pytest.mark.parametrize(
    ("shape", "dtype", "network", "layout"),
    [
        ((84, 84, 4), np.uint8, "nature_cnn", "channels_last"),
        ((3, 40, 60), np.uint8, "quick_cnn", "channels_first"),
        ((40, 60), np.uint8, "quick_cnn", "channels_last"),
        ((32, 32, 1), np.float32, "quick_cnn", "channels_last"),
        ((3, 3, 8), np.uint8, "mlp", "channels_first"),
        ((40, 60), np.float32, "mlp", "auto"),
        ((), np.uint16, "mlp", "auto"),
    ],
)
def test_every_box_gets_a_network_that_runs_and_leaves_its_input_alone(shape, dtype, network, layout):
    space = spaces.Box(0, 255, shape, dtype)
    settings = resolve_policy(PolicyConfig(), space)
    assert (settings.network, settings.image_layout) == (network, layout)
    observation = torch.from_numpy(np.full((2, *shape), 7, dtype))
    assert Policy(Spaces(space, spaces.Discrete(2)), settings).value({ROOT: observation}, None).shape == (2,)
    assert (observation.numpy() == 7).all()


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((4,), {"network": "quick_cnn"}, "needs images"),
        ((20, 20, 3), {"network": "nature_cnn"}, "20×20 pixels are too small"),
        ((4,), {"network_kwargs": {"hiden": [8]}}, "Did you mean 'policy.network_kwargs.hidden'"),
    ],
)
def test_a_network_that_cannot_be_built_is_refused(shape, settings, message):
    with pytest.raises(ConfigError, match=message):
        Policy(Spaces(spaces.Box(0, 1, shape), spaces.Discrete(2)), PolicyConfig(**settings))
