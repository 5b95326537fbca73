import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from strategies import any_space

from simmaster import ConfigError, make_policy
from simmaster.spaces.leaves import by_path
from simmaster.spaces.nests import stack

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


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"recurrent": "lstm"}, {"recurrent": "gru", "critic_only": ["secret"]}], ids=str)
@settings(max_examples=15)
@given(any_space(), any_space())
def test_a_batch_acts_as_its_rows_would_alone(keys, seen, actions):
    seen = spaces.Dict(seen=seen, secret=spaces.Discrete(3), seed=0)
    policy = make_policy(seen, actions, **keys)
    for each in policy.module.heads.parameters():
        each.data.normal_()
    games = [[seen.sample() for _ in range(3)] for _ in range(2)]
    for step in (step for game in games for step in game) if "critic_only" in keys else ():
        del step["secret"]
    alone = []
    for game in games:
        for time, step in enumerate(game):
            if time in (0, 2):
                policy.reset()
            alone.append(policy.act(step, greedy=True))
    for time, steps in enumerate(zip(*games, strict=True)):
        batch = policy.act_batch(stack(steps) if time else list(steps), greedy=True, first=[time == 2] * 2)
        for path, column in by_path(actions, batch).items():
            expected = np.array([by_path(actions, each)[path] for each in alone[time::3]])
            np.testing.assert_allclose(column, expected, rtol=1e-3, atol=1e-3)
            assert column.dtype == expected.dtype


def test_probabilities_are_those_that_actions_are_sampled_with():
    parts = {"one": spaces.Discrete(3, start=4), "many": spaces.MultiDiscrete([2, 3]), "bits": spaces.MultiBinary(2)}
    policy, rows = make_policy(SEEN, spaces.Dict(parts | {"push": spaces.Box(-1, 1)})), 20_000
    for each in policy.module.heads.parameters():
        each.data.normal_(0, 0.2)
    policy.reset(seed=0)
    found = policy.probabilities(ARM, {"one": [1, 0, 1]})
    sampled = policy.act_batch({"arm": np.tile(ARM["arm"], (rows, 1))}, action_mask={"one": [[1, 0, 1]] * rows})
    assert (found["push"], found["one"][1]) == (None, 0)
    np.testing.assert_allclose(np.bincount(sampled["one"] - 4) / rows, found["one"], atol=0.015)
    np.testing.assert_allclose(np.bincount(sampled["many"][:, 1]) / rows, found["many"][1], atol=0.015)
    np.testing.assert_allclose(sampled["bits"].mean(0), found["bits"], atol=0.015)


def test_the_module_scores_the_environments_actions_and_changing_it_changes_the_policy():
    policy = make_policy(SEEN, spaces.Discrete(3, start=4))
    now = policy.module({"arm": np.float32([ARM["arm"]] * 3)}, np.arange(4, 7))
    np.testing.assert_allclose(now.log_prob.exp().detach(), policy.probabilities(ARM), rtol=1e-6)
    (-now.log_prob[2]).backward()
    torch.optim.SGD(policy.module.parameters(), 1).step()
    assert policy.act(ARM, greedy=True) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy.act_batch(ARM), "one observation, not a batch"),
        (lambda policy: policy.module({"arm": torch.zeros(3, 2)}, [0]), r"actions have shape \[1\], not \[3\]"),
        (lambda policy: policy.module({"arm": torch.zeros(2, 2)}, [0.7, 1]), "actions must be whole numbers"),
        (lambda policy: policy.act_batch([]), "no observations"),
        (
            lambda policy: policy.act_batch([ARM, {"arm": [0, np.nan]}]),
            r"in row 1, the observation\['arm'\]\[1\] is not",
        ),
        (lambda policy: policy.act_batch([ARM] * 2, action_mask=[[1, 1]]), "action_mask has 1 rows, but there are 2"),
        (lambda policy: policy.act_batch([ARM] * 2, first=[True]), r"first has shape \(1,\)"),
        (lambda policy: [policy.act_batch([ARM] * rows) for rows in (2, 3)], "remembers 2 rows, not 3. Call reset"),
        (lambda policy: make_policy(SEEN, spaces.Box(-1, 1)).probabilities(ARM), "is for discrete actions"),
    ],
)
def test_a_bad_batch_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_policy(SEEN, spaces.Discrete(2), recurrent="gru"))
