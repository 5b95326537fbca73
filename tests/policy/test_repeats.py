"""Working out each distinct window once changes only the rounding."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.lib.stride_tricks import sliding_window_view

from simmaster.config.schema import PolicyConfig
from simmaster.policy import networks
from simmaster.policy.actor_critic import ActorCritic
from simmaster.policy.cpu import repeats
from simmaster.policy.cpu.repeats import distinct_windows
from simmaster.policy.predictor import Predictor
from simmaster.spaces.description import Spaces
from simmaster.training.footprint import gradient_row_bytes

ROWS = 96
SHAPES = st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(3, 9), st.integers(1, 3))


def sprites(shape, count):
    """Images of one colour, each with so many pixels of others."""
    rng, images = np.random.default_rng(0), np.full((ROWS, *shape), 90, np.uint8)
    images.put(rng.integers(images.size, size=ROWS * count), rng.integers(256, size=ROWS * count))
    return images


def policy_for(shape, **settings):
    torch.manual_seed(0)
    return ActorCritic(Spaces(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(3)), PolicyConfig(**settings))


def values(policy, pixels):
    return policy.estimate_value({"": torch.as_tensor(pixels)}, torch.zeros(len(pixels), 0))


def assert_complete(found, maps, kernel, stride):
    every = np.moveaxis(sliding_window_view(maps, (kernel, kernel), (1, 2))[:, ::stride, ::stride], 3, 5)
    np.testing.assert_array_equal(found.contents[found.ids[..., 0]], every.reshape(*every.shape[:3], -1))


@given(
    arrays(st.sampled_from([np.uint8, np.int32, np.float32]), SHAPES, elements=st.integers(0, 2)),
    st.integers(1, 3),
    st.integers(1, 3),
)
def test_each_place_gets_its_own_window(maps, kernel, stride):
    assert_complete(distinct_windows(maps[:, ::-1], kernel, stride), maps[:, ::-1], kernel, stride)


def test_windows_with_one_hash_are_kept_apart(monkeypatch):
    monkeypatch.setattr(repeats, "_multipliers", lambda count: np.zeros(count, np.uint64))
    assert_complete(distinct_windows(maps := sprites((8, 8, 1), 5), 3, 1), maps, 3, 1)


@pytest.mark.parametrize(
    ("network", "shape", "count", "layers"),
    [
        ("nature_cnn", (84, 84, 4), 1, 3),
        ("nature_cnn", (84, 84, 4), 6, 2),
        ("nature_cnn", (3, 70, 93), 30, 1),
        ("nature_cnn", (84, 84, 4), 2000, 0),
        ("nature_cnn", (84, 84, 4), 100_000, 0),
        ("quick_cnn", (42, 42, 4), 2, 2),
        ("quick_cnn", (65, 70), 2, 2),
        ("quick_cnn", (2, 32, 32, 3), 1, 2),
    ],
)
def test_values_and_gradients_are_those_of_plain_convolutions(network, shape, count, layers, monkeypatch):
    policy, pixels = policy_for(shape, network=network), sprites(shape, count)
    policy.observe({"": torch.from_numpy(pixels)})
    [cnn] = policy.actor.encoder.cnns
    assert cnn.begin(policy.inputs({"": torch.from_numpy(pixels)})[""])[1] == layers

    def results():
        found = values(policy, pixels)
        return found, *torch.autograd.grad(found.square().mean(), list(cnn.parameters()))

    once, acting = results(), Predictor(policy, None).value({"": pixels}, np.zeros((ROWS, 0), np.float32))
    monkeypatch.setattr(networks, "convolve_once", lambda x, _: (x / 255 if x.dtype == torch.uint8 else x, 0))
    plain = results()
    for found, expected in zip((*once, torch.from_numpy(acting)), (*plain, plain[0]), strict=True):
        assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.filterwarnings("ignore")  # Tracing is deprecated.
@pytest.mark.parametrize("way", ["trace", "export", "vmap", "saliency"])
def test_a_network_can_still_be_recorded_and_differentiated(way):
    [cnn] = policy_for((84, 84, 4)).actor.encoder.cnns
    pixels = torch.from_numpy(sprites((84, 84, 4), 1)[:16]) / 255
    others = pixels.flip(1)
    if way == "trace":
        if not hasattr(torch.jit, "trace"):
            pytest.skip("this torch has no tracer")
        found = torch.jit.trace(cnn, pixels, check_trace=False)(others)
    elif way == "export":
        found = torch.export.export(cnn, (pixels,)).module()(others)
    elif way == "vmap":
        [found] = torch.vmap(cnn)(others[None])
    else:
        found = cnn(leaf := others.clone().requires_grad_())
        assert torch.autograd.grad(found.sum(), leaf)[0].any()
    torch.testing.assert_close(found, cnn(others), atol=1e-4, rtol=0)


def test_bf16_computes_every_window():
    [cnn] = policy_for((84, 84, 4)).actor.encoder.cnns
    with torch.autocast("cpu", torch.bfloat16):
        assert cnn.begin(torch.from_numpy(sprites((84, 84, 4), 1)))[1] == 0


def test_memory_is_planned_for_images_without_repeats():
    assert gradient_row_bytes(policy_for((256, 256, 3))) > 2 * 4 * (256 * 256 * 3 + 63 * 63 * 32)
