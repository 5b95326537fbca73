import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from simmaster import ConfigError, make_policy
from simmaster.config.schema import PolicyConfig
from simmaster.policy.actions import ActionLayout
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.choices import resolve_policy
from simmaster.policy.images import ForConvolution, as_image
from simmaster.policy.networks import ACTIVATIONS, Dense
from simmaster.policy.normalizers import Normalizer
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT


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
    [action] = ActionLayout(space, 2).decode({ROOT: torch.tensor([[-9, 0, 0.5]])})[ROOT].numpy().astype(space.dtype)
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


@pytest.mark.parametrize(
    ("space", "centre"),
    [
        (spaces.Box(-1e4, 1e4, (2, 2, 1)), 0),
        (spaces.Box(-1e4, 1e4, (64, 64, 1)), 0),
        (spaces.Box(0, 2**40, (1,), np.int64), 10**9),
    ],
)
def test_a_small_signal_survives_loose_bounds_and_a_large_offset(space, centre):
    inputs = ActorCritic(Spaces(space, spaces.Discrete(2)), PolicyConfig()).inputs
    seen = {ROOT: torch.from_numpy(np.stack([np.full(space.shape, centre + side, space.dtype) for side in (-1, 1)]))}
    inputs.observe(seen, lambda tensor: tensor)
    assert inputs(seen)[ROOT].flatten(1)[:, 0].tolist() == pytest.approx([-1, 1], abs=0.01)


@pytest.mark.parametrize("as_convolution", [False, True])
def test_dense_is_a_matrix_product(as_convolution, monkeypatch):
    monkeypatch.setattr("simmaster.policy.networks._DENSE_AS_CONVOLUTION", as_convolution)
    dense, maps = Dense(3, 5, (4, 2)), torch.randn(6, 3, 4, 2)
    torch.testing.assert_close(dense(maps), maps.flatten(1) @ dense.weight.flatten(1).T + dense.bias)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_segment_is_judged_as_it_was_played_and_an_episode_forgets_the_last(kind):
    torch.manual_seed(0)
    policy = ActorCritic(Spaces(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))), PolicyConfig(recurrent=kind))
    seen, first, start = torch.randn(6, 2, 3), torch.zeros(6, 2, dtype=bool), torch.randn(2, policy.state_size)
    first[3, 0], state, steps = True, start, []
    for row, begins in zip(seen, first, strict=True):
        steps.append(policy.step({ROOT: row}, state * ~begins[:, None], None, torch.randn(2, 2)))
        state = steps[-1].state
    action = {ROOT: torch.stack([step.action[ROOT] for step in steps])}
    now = policy.evaluate({ROOT: seen}, start, first, None, action)
    torch.testing.assert_close(now.log_prob, torch.stack([step.log_prob for step in steps]))
    torch.testing.assert_close(now.value, torch.stack([step.value for step in steps]))
    same = policy.evaluate({ROOT: seen}, -start, first, None, action).value == now.value
    assert same.T.tolist() == [[False] * 3 + [True] * 3, [False] * 6]


def test_a_stack_of_colour_frames_reaches_the_convolution_alike_in_either_layout():
    last = torch.randn(2, 4, 9, 8, 3)
    first = last.movedim(4, 2)
    seen = [ForConvolution(as_image(spaces.Box(0, 255, x.shape[1:], np.uint8)))(x) for x in (last, first)]
    assert torch.equal(seen[0], seen[1])
    assert torch.equal(seen[0], first.flatten(1, 2))


def test_the_users_network_gets_float_batches_nested_as_its_space():
    class Net(torch.nn.Module):
        def forward(self, batch):
            seen.append(batch)
            return batch["arm"][0]

    seen = []
    space = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(3, start=5)]), eye=spaces.Box(0, 255, (4, 6, 3), np.uint8))
    policy = make_policy(space, spaces.Discrete(2), network=lambda given: Net() if given == space else None)
    policy.act({"arm": (6,), "eye": np.full((4, 6, 3), 51)})
    assert seen[-1]["arm"][0].tolist() == [[0, 1, 0]]
    torch.testing.assert_close(seen[-1]["eye"], torch.full((1, 4, 6, 3), 0.2))


def test_the_nature_network_has_its_published_size():
    policy = ActorCritic(Spaces(spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(6)), PolicyConfig())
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
        ((2, 20, 24, 3), np.uint8, "quick_cnn", "channels_last"),
        ((2, 3, 20, 24), np.uint8, "quick_cnn", "channels_first"),
        ((40, 60), np.float32, "mlp", "auto"),
        ((), np.uint16, "mlp", "auto"),
    ],
)
def test_every_box_gets_a_network_that_runs_and_leaves_its_input_alone(shape, dtype, network, layout):
    space = spaces.Box(0, 255, shape, dtype)
    settings = resolve_policy(PolicyConfig(), space)
    assert (settings.network, settings.image_layout) == (network, layout)
    observation = torch.from_numpy(np.full((2, *shape), 7, dtype))
    assert ActorCritic(Spaces(space, spaces.Discrete(2)), settings).estimate_value({ROOT: observation}, None).shape == (
        2,
    )
    assert (observation.numpy() == 7).all()


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((4,), {"network": "quick_cnn"}, "needs images"),
        ((20, 20, 3), {"network": "nature_cnn"}, "20×20 pixels are too small"),
        ((4,), {"network": lambda space: 3}, "returned 3, not a torch.nn.Module"),
        (
            (4,),
            {"network": lambda space: torch.nn.Linear(5, 2)},
            r"(?s)failed on float32 batches of shape \[5, 4\].*mat1",
        ),
        ((4, 2), {"network": lambda space: torch.nn.Linear(2, 6)}, r"gave shape \[5, 4, 6\], not a tensor of \[5, f"),
        ((4,), {"network": lambda space: None, "network_kwargs": {"width": 1}}, "unexpected keyword argument 'width'"),
        ((4,), {"network_kwargs": {"hiden": [8]}}, "Did you mean 'policy.network_kwargs.hidden'"),
        ((4,), {"network_kwargs": {"hidden": [10**15]}}, "policy.network_kwargs or recurrent_size too large"),
        ((4,), {"recurrent": "gru", "recurrent_size": 10**30}, "policy.network_kwargs or recurrent_size too large"),
    ],
)
def test_a_network_that_cannot_be_built_is_refused(shape, settings, message):
    with pytest.raises(ConfigError, match=message):
        ActorCritic(Spaces(spaces.Box(0, 1, shape), spaces.Discrete(2)), PolicyConfig(**settings))


@pytest.mark.parametrize("name", ["leaky_relu", "nn.SiLU", torch.nn.Mish, *ACTIVATIONS])
def test_any_of_torchs_activations_follows_each_layer_norm(name):
    kwargs = {"activation": name, "layer_norm": True, "hidden": [5]}
    policy = make_policy(spaces.Box(-1, 1, (2,)), spaces.Discrete(2), network_kwargs=kwargs)
    kinds = [type(layer).__name__.lower() for layer in policy.module.actor.encoder.mlp]
    assert kinds == [
        "linear",
        "layernorm",
        getattr(name, "__name__", name).lower().replace("_", "").removeprefix("nn."),
    ]
    assert policy.value([0.5, 0.1]) == policy.value([0.5, 0.1])


@pytest.mark.parametrize("network", ["quick_cnn", "nature_cnn", "impala_resnet"])
def test_a_cnn_with_another_activation_sees_scaled_pixels_and_has_no_relu(network):
    keys = {"network": network, "network_kwargs": {"cnn_activation": "elu", "layer_norm": True}, "share_network": False}
    space, keys = spaces.Box(0, 255, (36, 36, 1), np.uint8), keys | {"normalize_observations": False}
    policy, pixels = make_policy(space, spaces.Discrete(2), **keys), np.full((1, 36, 36, 1), 255, np.uint8)
    assert not any(isinstance(layer, torch.nn.ReLU) for layer in policy.module.modules())
    expected = policy.module.value_head(
        torch.nn.Sequential(*policy.module.critic.encoder.cnns[0])(torch.ones(1, 36, 36, 1))
    )
    value = Predictor(policy.module, None).value({ROOT: pixels}, np.zeros((1, 0), np.float32))
    assert value.item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("network", ["mlp", "quick_cnn", lambda space: torch.nn.Flatten()], ids=["mlp", "cnn", "own"])
@pytest.mark.parametrize("share", [True, False, "auto"])
def test_the_critic_has_a_network_of_its_own_as_asked(network, share):
    policy = make_policy(spaces.Box(0, 1, (16, 16, 1)), spaces.Discrete(2), network=network, share_network=share)
    assert (policy.module.critic is None) == (network != "mlp" if share == "auto" else share)


def test_a_shared_network_cannot_keep_a_secret_from_the_actor():
    seen = spaces.Dict(seen=spaces.Discrete(2), secret=spaces.Discrete(2))
    with pytest.raises(ConfigError, match="share_network cannot be true with critic_only"):
        make_policy(seen, spaces.Discrete(2), share_network=True, critic_only=["secret"])


def test_a_critics_widths_are_refused_if_it_has_no_network_of_its_own():
    settings = PolicyConfig(share_network=True, network_kwargs={"critic_hidden": [8]})
    with pytest.raises(ConfigError, match="critic_hidden is for a value network of its own"):
        ActorCritic(Spaces(spaces.Box(0, 1, (2,)), spaces.Discrete(2)), settings)
