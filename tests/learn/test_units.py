"""What is learned does not depend on the units or the encoding of rewards, observations and actions."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support import lines, run_toy
from torch import nn
from toys import Toy

from simmaster import load_policy, make_policy, train
from simmaster.config.schema import PolicyConfig
from simmaster.policy.actions import ActionLayout
from simmaster.policy.actor_critic import ActorCritic
from simmaster.service.store import TrainerStore
from simmaster.service.trainers import Trainers
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT

TINY, HUGE = 2.0**-40, 2.0**30  # Powers of two change no rounding, so whole runs can be held equal.


class Sides(Toy):
    """Pays for naming the sign that it shows, but nothing in its first `unpaid` steps."""

    reward_unit = observation_unit = 1.0
    unpaid = 0

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return np.float32([(2 * self.side - 1) * self.observation_unit])

    def pay(self, action):
        return self.reward_unit * float(action == self.side and self.total > self.unpaid)


def assert_same_but_for_units(weights, reference):
    for name in (name for name in reference if not name.startswith("returns.")):
        np.testing.assert_allclose(weights[name], reference[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("name", "unpaid"), [("ppo", 50), ("impala", 0), pytest.param("ba3c", 0, marks=pytest.mark.slow)]
)
def test_rewards_in_any_unit_give_the_same_weights_even_with_lag_or_none_at_first(name, unpaid):
    def weights(unit):
        settings = {"algorithm.name": name, "algorithm.gamma": 0.5, "run.deterministic": True}
        result = run_toy(lambda: Sides(reward_unit=unit, unpaid=unpaid), 2000, settings)
        assert result["return_mean"] > 2.4 * unit
        return load_policy(result["run_dir"]).get_weights()

    reference = weights(1.0)
    for unit in (TINY, HUGE):
        assert_same_but_for_units(weights(unit), reference)


@pytest.mark.parametrize("unit", [TINY, HUGE])
def test_finite_differences_learn_from_rewards_and_observations_in_any_unit(unit):
    algorithm = {"name": "finite_differences", "lr": 0.2, "noise_std": 0.2, "obs_stats_update_chance": 0.5}
    env = {"id": lambda: Sides(reward_unit=unit, observation_unit=unit), "count": 32}
    run = {"steps": 10_000, "stop_at_return": 2.5 * unit}
    config = {"env": env, "algorithm": algorithm, "run": run, "simulators.processes": 0}
    assert train(config)["stop_reason"] == "stop_at_return"


def test_the_service_gives_the_same_weights_for_rewards_in_any_unit():
    def weights(unit):
        torch.manual_seed(0)
        env, trainers = Sides(reward_unit=unit), Trainers(TrainerStore(Path(tempfile.mkdtemp(dir="."))))
        policy = make_policy(env.observation_space, env.action_space)
        config = {"observation_space": env.observation_space, "action_space": env.action_space}
        policy.reset(seed=0)
        for job in range(3):
            rows = []
            for step in range(32):
                seen, _ = env.reset(seed=32 * job + step)
                action, row = policy.sample(seen)
                rows.append({**row, "obs": seen, "rewards": env.step(action)[1], "dones": step % 4 == 3})
            rollouts = {key: [row[key] for row in rows] for key in rows[0]}
            body = {"uid": "a", "config": config, "rollouts": rollouts, "weights": policy.get_weights()}
            policy.set_weights(trainers.run("worker", body)["weights"])
        return policy.get_weights()

    threads = torch.get_num_threads()
    try:
        reference = weights(1.0)
        for unit in (TINY, HUGE):
            assert_same_but_for_units(weights(unit), reference)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["ppo", "impala", "ba3c"])
def test_until_the_first_reward_the_value_is_zero_and_the_policy_does_not_drift(name, states):
    settings = {"algorithm.name": name, "algorithm.entropy_coef": 0}
    policy = load_policy(run_toy(lambda: Sides(unpaid=10**6), 600, settings)["run_dir"])
    assert policy.value([1]) == 0
    np.testing.assert_array_equal(
        policy.get_weights()["heads.0.logits.weight"], states[0]["policy.heads.0.logits.weight"]
    )


def test_returns_that_never_vary_are_learned_in_their_own_unit():
    policy = load_policy(run_toy(lambda: Toy(length=1, pay=lambda action: 1e-9), 500)["run_dir"])
    assert policy.value([0]) == pytest.approx(1e-9, rel=1e-3, abs=0)


def test_observations_in_tiny_units_are_learned_from():
    assert run_toy(lambda: Sides(observation_unit=1e-12), 2000, {"algorithm.gamma": 0.5})["return_mean"] > 2.6


@pytest.mark.parametrize("unit", [TINY, HUGE])
@pytest.mark.parametrize(("shape", "bound"), [((3,), np.inf), ((16, 16, 2), np.inf), ((64, 64, 2), 1e30)])
def test_each_feature_or_channel_is_standardised_alike_whatever_its_unit(shape, bound, unit):
    def scores(data):
        inputs = ActorCritic(Spaces(spaces.Box(-bound, bound, shape), spaces.Discrete(2)), PolicyConfig()).inputs
        inputs.observe({ROOT: data}, lambda tensor: tensor)
        return inputs({ROOT: data})[ROOT]

    data = 3 + torch.randn(20, *shape, generator=torch.Generator().manual_seed(0))
    rescaled = torch.cat([data[..., :1] * unit, data[..., 1:]], -1)
    torch.testing.assert_close(scores(rescaled), scores(data))
    assert scores(data).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_feature_that_never_varies_scores_zero(dtype):
    inputs = ActorCritic(Spaces(spaces.Box(-np.inf, np.inf, (3,), dtype), spaces.Discrete(2)), PolicyConfig()).inputs
    data = {ROOT: torch.from_numpy(np.tile(dtype([0, 0.1, 1e12 / 3]), (777, 1)))}
    for _ in range(3):
        inputs.observe(data, lambda tensor: tensor)
        assert inputs(data)[ROOT].abs().max() < 0.05


def test_flags_in_a_grid_of_bytes_are_not_drowned_by_its_bounds():
    inputs = ActorCritic(Spaces(spaces.Box(0, 255, (7, 7, 3), np.uint8), spaces.Discrete(2)), PolicyConfig()).inputs
    data = {ROOT: torch.arange(2, dtype=torch.uint8).reshape(2, 1, 1, 1).repeat(1, 7, 7, 3)}
    inputs.observe(data, lambda tensor: tensor)
    assert inputs(data)[ROOT].abs().min() > 0.5


def test_an_image_whose_channels_have_bounds_of_their_own_is_standardised():
    space = spaces.Box(0, np.tile(np.float32([255, 255, 255, 2]), (64, 64, 1)))
    inputs = ActorCritic(Spaces(space, spaces.Discrete(2)), PolicyConfig()).inputs
    data = {ROOT: torch.from_numpy(np.stack([space.low, space.high]))}
    inputs.observe(data, lambda tensor: tensor)
    assert inputs(data)[ROOT][1, 0, 0].tolist() == pytest.approx([1] * 4, abs=0.01)


def test_the_best_action_is_found_in_a_wide_box():
    def wide():
        return Toy(action_space=spaces.Box(0, 2e6, (1,)), length=1, pay=lambda action: -abs(action[0] / 2e6 - 0.8))

    [action] = load_policy(run_toy(wide, 8000, {"algorithm.lr": 0.02, "algorithm.max_lag": 0})["run_dir"]).act(
        [0], greedy=True
    )
    assert action / 2e6 == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (-1e30, 1e30, np.float32, 1e30),
        (0, 10**9, np.int32, 10**9),
        (0, 65535, np.uint16, 65535),
        (0, 2**31 - 1, np.int32, 1),
        (-(2**63), 2**63 - 1, np.int64, 1),
        (-65504, 65504, np.float16, 1),
        (-3.4e38, 3.4e38, np.float64, 1),
    ],
)
def test_only_bounds_near_the_limits_of_a_dtype_mean_unbounded(low, high, dtype, expected):
    action = ActionLayout(spaces.Box(low, high, (1,), dtype), 2).decode({ROOT: torch.ones(1, 1)})[ROOT]
    assert action.item() == pytest.approx(expected)


class Tiles(Toy):
    """Pays for saying whether the code in its grid's corner is odd."""

    length = 1

    def observe(self):
        self.grid = self.np_random.integers(6, size=self.observation_space.shape, dtype=self.observation_space.dtype)
        return self.grid

    def pay(self, action):
        return float(action == self.grid.flat[0] % 2)


class Embedded(nn.Embedding):
    def __init__(self, space):
        super().__init__(6, 8)

    def forward(self, codes):
        return super().forward(codes.flatten(1)[:, 0].long())


@pytest.mark.parametrize(("shape", "dtype"), [((5, 5), np.uint8), ((21, 79), np.uint8), ((7, 7, 3), np.int64)])
def test_without_normalisation_the_users_network_gets_the_codes_of_a_grid(shape, dtype):
    settings = {"policy.network": Embedded, "policy.normalize_observations": False, "algorithm.lr": 0.02}
    run_dir = run_toy(lambda: Tiles(observation_space=spaces.Box(0, 255, shape, dtype)), 1200, settings)["run_dir"]
    assert lines(run_dir, "metrics")[-1]["return_mean"] > 0.9
    policy = load_policy(run_dir, network=Embedded)
    assert [policy.act(np.full(shape, code), greedy=True) for code in range(6)] == [0, 1] * 3


def test_by_default_the_users_network_gets_scaled_pixels_in_training_and_after_loading():
    def network(space):
        layers = nn.Sequential(nn.Flatten(), nn.Linear(256, 2))
        layers.register_forward_pre_hook(lambda layer, inputs: brightest.append(inputs[0].max().item()))
        return layers

    def white():
        return Toy(observation_space=spaces.Box(0, 255, (16, 16), np.uint8), observe=lambda: np.full((16, 16), 255))

    brightest = []
    load_policy(run_toy(white, 128, {"policy.network": network})["run_dir"], network=network).act(white().observe())
    assert max(brightest) == brightest[-1] == 1


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("order", ["shwc", "schw", "cshw", "chws", "hwcs", "hwsc"])
def test_stacked_colour_frames_get_a_cnn_in_any_order_of_axes(order, dtype):
    frames = np.zeros((4, 84, 70, 3), dtype)
    frames[:, 5, 9] = 255
    frames = np.einsum(f"shwc->{order}", frames)
    policy = ActorCritic(
        Spaces(spaces.Box(0, 255, frames.shape, dtype), spaces.Discrete(2)),
        PolicyConfig(network_kwargs={"features": 2}),
    )
    assert policy.settings.network == "nature_cnn"
    seen, convolution = [], next(layer for layer in policy.modules() if isinstance(layer, nn.Conv2d))
    convolution.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0]))
    policy.estimate_value({ROOT: torch.from_numpy(frames[None])}, torch.zeros(1, 0))
    assert seen[0].shape == (1, 12, 84, 70)
    assert seen[0][0, :, 5, 9].sum() == seen[0].sum() == pytest.approx(12)


@pytest.mark.parametrize(("low", "network"), [(0, "nature_cnn"), (-1, "mlp")])
def test_a_large_matrix_of_floats_is_a_grey_frame_if_it_has_the_bounds_of_one(low, network):
    assert make_policy(spaces.Box(low, 1, (84, 84)), spaces.Discrete(2)).policy_keys["network"] == network
