import numpy as np
import pytest
from gymnasium import spaces

from simmaster import ConfigError, make_policy

SEEN = spaces.Dict(arm=spaces.Box(-1, 1, (2,)))
ARM = {"arm": [0.5, -0.5]}


def test_weights_carry_a_policy_into_another():
    one, other = (make_policy(SEEN, spaces.Box(-1, 1, (3,)), network_kwargs={"hidden": [8]}) for _ in range(2))
    assert one.value(ARM) != other.value(ARM)
    other.set_weights(weights := one.get_weights())
    weights["value_head.bias"] += 1
    assert one.value(ARM) == other.value(ARM)
    np.testing.assert_array_equal(one.act(ARM, greedy=True), other.act(ARM, greedy=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"value_head.bias": [np.nan]}, "not finite"), ({"value_head.bias": [1, 2]}, r"shape \(2,\)"), ({"x": 1}, "'x'")],
)
def test_bad_weights_change_nothing(change, message):
    policy = make_policy(SEEN, spaces.Discrete(2))
    before = policy.get_weights()
    with pytest.raises(ValueError, match=message):
        policy.set_weights({name: array + 1 for name, array in before.items()} | change)
    np.testing.assert_equal(policy.get_weights(), before)


def test_acting_is_remembered_until_a_reset_and_valuing_is_not():
    policy = make_policy(SEEN, spaces.Discrete(2), recurrent="lstm")
    fresh = policy.value(ARM)
    assert policy.value(ARM) == fresh
    policy.act(ARM)
    assert policy.value(ARM) != fresh
    policy.reset()
    assert policy.value(ARM) == fresh


def test_a_seed_repeats_the_sampling():
    policy, plays = make_policy(SEEN, spaces.Discrete(50)), []
    for seed in (1, 1, 2):
        policy.reset(seed=seed)
        plays.append([policy.act(ARM) for _ in range(10)])
    assert plays[0] == plays[1] != plays[2]


MIXED = spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1, (1,)), c=spaces.Discrete(2, start=7))


@pytest.mark.parametrize(
    ("mask", "legal"),
    [
        ([0, 1, 0, 0, 1, 1, 0], {(1, 2, 7)}),
        ({"a": (np.int8([0, 1]), np.int8([1, 0, 1])), "b": None, "c": [False, True]}, {(1, 0, 8), (1, 2, 8)}),
        ({"a": [1, 0, 0, 1, 0]}, {(0, 1, 7), (0, 1, 8)}),
    ],
)
def test_a_mask_may_be_flat_or_nested(mask, legal):
    policy = make_policy(SEEN, MIXED)
    actions = [policy.act(ARM, action_mask=mask) for _ in range(60)]
    assert {(*action["a"], action["c"]) for action in actions} == legal


@pytest.mark.parametrize(
    ("observation", "mask", "message"),
    [
        ({"leg": [0, 0]}, None, r"has the keys \['leg'\], but its space needs the entry 'arm'"),
        ({"arm": [0]}, None, r"observation\['arm'\] has shape \(1,\)"),
        ({"arm": [0, np.nan]}, None, r"observation\['arm'\]\[1\] is not finite"),
        (ARM, [1, 1, 0, 0, 0, 1, 1], r"allows no action\['a'\]\[1\]"),
        (ARM, [1, 1], "has 2 flags.*needs 7"),
        (ARM, [0, -np.inf, 0, 0, 0, 0, 0], "holds -inf"),
        (ARM, {"a": [1] * 4, "c": [1] * 3}, r"mask\['a'\] has 4 flags"),
        ((ARM, {}), None, "Of what reset returns, pass the first"),
        (ARM, {"z": [1]}, "not flags for"),
    ],
)
def test_what_does_not_fit_is_named(observation, mask, message):
    with pytest.raises(ValueError, match=message):
        make_policy(SEEN, MIXED).act(observation, action_mask=mask)


def test_a_nested_mask_in_the_observation_is_matched_by_key():
    actions = spaces.Dict([("move", spaces.Discrete(3)), ("attack", spaces.Discrete(3))])
    masks = spaces.Dict([("attack", spaces.MultiBinary(3)), ("move", spaces.MultiBinary(3))])
    policy = make_policy(spaces.Dict(action_mask=masks), actions)
    assert policy.act({"action_mask": {"move": [1, 0, 0], "attack": [0, 0, 1]}}) == {"move": 0, "attack": 2}
    with pytest.raises(ConfigError, match="has no entry 'attack'"):
        make_policy(spaces.Dict(action_mask=spaces.Dict(move=spaces.MultiBinary(3))), actions)


def test_a_wrong_key_or_space_is_named():
    with pytest.raises(ConfigError, match=r"Did you mean 'policy\.recurrent'"):
        make_policy(SEEN, MIXED, recurent="gru")
    with pytest.raises(ConfigError, match="is Text"):
        make_policy(spaces.Text(3), MIXED)


def test_a_batch_is_named_as_one_and_another_misfit_gets_no_hint():
    policy = make_policy(spaces.Box(0, 1, (4,)), spaces.Discrete(2))
    with pytest.raises(ValueError, match="looks like a batch"):
        policy.act(np.zeros((8, 4)))
    with pytest.raises(ValueError, match=r"\(4,\)\.$"):
        policy.act(np.zeros(5))
