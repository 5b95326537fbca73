import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from strategies import any_space

from simmaster.spaces.description import SpaceError, build_space, describe_space
from simmaster.spaces.layout import Layout, all_true, any_true
from simmaster.spaces.leaves import ROOT
from simmaster.spaces.nests import map_arrays, unflatten
from simmaster.wire.codec import dumps, loads

BOX = spaces.Box(0, 255, (2,), np.uint8)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.Box(0, 255, (84, 84, 4), np.uint8),
        spaces.Box(np.array([-np.inf, 0, 2]), np.array([np.inf, np.inf, 2]), dtype=np.float64),
        spaces.Box(-1, 1, (), np.float32),
        spaces.Box(0, 1, (3,), np.bool_),
        spaces.Dict(
            [("z", spaces.MultiBinary([2, 3])), ("a", spaces.Tuple([spaces.MultiDiscrete([2, 5], start=[1, -1])]))]
        ),
        spaces.Dict({3: spaces.MultiBinary(2), 7: spaces.Discrete(2)}),
    ],
)
def test_a_space_crosses_the_wire_unchanged(space):
    for there_and_back in (lambda value: loads(dumps(value)), lambda value: json.loads(json.dumps(value))):
        rebuilt = build_space(there_and_back(describe_space(space, "observation")))
        assert (rebuilt, repr(rebuilt)) == (space, repr(space))


@given(any_space(), st.integers(0, 99))
def test_any_value_survives_its_space_the_layout_and_the_codec(space, seed):
    space.seed(seed)
    value, layout = space.sample(), Layout(build_space(loads(dumps(describe_space(space, "action")))), "action")
    layout.write(rows := layout.zeros(1), 0, value)
    layout.check(rows := loads(dumps(rows)), 1)
    assert space.contains(layout.read(rows, 0))
    np.testing.assert_equal(layout.read(rows, 0), value)
    np.testing.assert_equal(unflatten({path: array[0] for path, array in rows.items()}), value)


@given(any_space(), st.integers(0, 99), st.sampled_from([lambda part: part, np.float64, np.ndarray.tolist]))
def test_the_short_cuts_write_and_read_what_the_plain_methods_do(space, seed, convert):
    space.seed(seed)
    layout = Layout(space, "action")
    plain, quick = layout.zeros(3), layout.zeros(3)
    for row in range(3):
        value = map_arrays(lambda part: convert(np.asarray(part)), space.sample())
        layout.write(plain, row, value)
        layout.writer(quick)(row, value)
    np.testing.assert_equal(quick, plain)
    assert list(map(repr, layout.read_all(quick))) == [repr(layout.read(plain, row)) for row in range(3)]


@pytest.mark.parametrize("value", [np.uint8([1]), np.uint8([[1, 2]]), np.int64([1, 256])])
def test_the_short_cut_neither_broadcasts_nor_wraps(value):
    layout = Layout(BOX, "observation")
    with pytest.raises(SpaceError):
        layout.writer(layout.zeros(1))(0, value)


@given(st.lists(st.booleans(), max_size=6), st.sampled_from([1, 2, -1]))
def test_searching_the_flags_bytes_agrees_with_numpy(values, stride):
    flags = np.array(values, bool)[::stride]
    assert (all_true(flags), any_true(flags)) == (flags.all(), flags.any())


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"type": "bx"}, "Did you mean 'box'"),
        ({"type": "box", "shape": [10**6, 10**6]}, "elements in all"),
        ({"type": "box", "shape": [1], "dtype": "object"}, "not a dtype"),
        ({"type": "box", "shape": [1], "low": 2, "high": 1}, "not a valid space"),
        ({"type": "discrete"}, "needs the key 'n'"),
        ({"type": "discrete", "n": 0}, "not a valid space"),
        ([], "is not a space"),
        ({"type": "tuple", "spaces": []}, "it is empty"),
        ({"type": "tuple", "spaces": [{"type": "multi_binary", "n": 1 << 23}] * 3}, "elements in all"),
        ({"type": "multi_discrete", "nvec": [2, 0.5]}, "whole numbers"),
        ({"type": "dict", "spaces": {"a": {"type": "dicsrete"}}}, "Did you mean 'discrete'"),
    ],
)
def test_a_bad_description_is_refused(description, cause):
    with pytest.raises(SpaceError, match=cause):
        build_space(description)


@pytest.mark.parametrize(
    ("space", "role", "message"),
    [
        (spaces.Text(5), "observation", "observation is Text.*gymnasium.ObservationWrapper"),
        (
            spaces.Dict(a=BOX, b=spaces.Tuple([spaces.Sequence(BOX)])),
            "observation",
            r"\['b'\]\[0\] is Sequence(.|\n)*keys: \[.a.\]",
        ),
        (spaces.OneOf([BOX, BOX]), "action", "action is OneOf.*gymnasium.ActionWrapper"),
    ],
)
def test_an_unsupported_space_is_named_with_a_way_out(space, role, message):
    with pytest.raises(SpaceError, match=message):
        describe_space(space, role)


def test_values_are_cast_into_their_row():
    layout = Layout(BOX, "observation")
    rows = layout.zeros(2)
    layout.write(rows, 1, [3.0, 200.0])
    assert rows[ROOT].tolist() == [[0, 0], [3, 200]]


@pytest.mark.parametrize(
    ("value", "cause"),
    [(7, r"shape \(\)"), ([0.5, 1], "holds 0.5"), ([300, 1], "holds 300"), (None, "not numbers"), ({}, "not numbers")],
)
def test_a_value_is_never_broadcast_rounded_or_wrapped(value, cause):
    layout = Layout(BOX, "observation")
    with pytest.raises(SpaceError, match=cause):
        layout.write(layout.zeros(1), 0, value)


@pytest.mark.parametrize(
    ("space", "rows", "cause"),
    [
        (spaces.Box(0, 1, (2,)), np.float32([[0, 0], [0, np.nan]]), r"observation\[1\] is not finite: nan"),
        (spaces.MultiDiscrete([2, 3]), np.array([[1, 2], [2, 2]]), r"observation\[0\] is outside MultiDiscrete"),
        (spaces.Discrete(2, start=10), np.array([10, 12]), "outside Discrete"),
    ],
)
def test_an_unsafe_row_is_found(space, rows, cause):
    with pytest.raises(SpaceError, match=cause) as error:
        Layout(space, "observation").check({ROOT: rows}, 2)
    assert error.value.row == 1
