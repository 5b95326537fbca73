"""The client table with no socket."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import any_space

from simmaster.master.clients import ClientTable
from simmaster.master.connection import NotOwed
from simmaster.spaces.description import SpaceError, Spaces
from simmaster.spaces.layout import Layout
from simmaster.spaces.leaves import ROOT
from simmaster.wire import messages


def waiting_group(action_space):
    """Return a table, and the batch of a group of three clients that wait for their first actions."""
    table, described = ClientTable(), Spaces(spaces.Box(0, 1, ()), action_space).describe()
    connection = table.admit(b"sim", table.check_hello(b"sim", messages.Hello(0, [[0], [1, 2, 3]], described), None))
    zeros, flags = np.zeros(3, np.float32), np.full(3, messages.FIRST, np.uint8)
    [batch] = connection.receive(messages.States(b"sim", table.run, 0, 1, 0, {ROOT: zeros}, zeros, flags))
    return table, batch


def replies(action_space, action, parts):
    table, batch = waiting_group(action_space)
    sent = []
    for rows in map(np.array, parts):
        sent += table.answer(batch.select(rows), {path: array[rows] for path, array in action.items()})
    return sent


WHOLE, IN_PARTS = [[True, True, True]], [[False, True, False], [True, False, True]]


@settings(max_examples=40)
@given(any_space(), st.integers(0, 99), st.booleans())
def test_a_group_gets_the_same_message_whether_answered_whole_or_in_parts(space, seed, needs_cast):
    space.seed(seed)
    layout = Layout(space, "action")
    action = layout.zeros(3)
    for row in range(3):
        layout.write(action, row, space.sample())
    if needs_cast:
        action = {path: array.astype(np.float64) for path, array in action.items()}
    [whole] = replies(space, action, WHOLE)
    assert replies(space, action, IN_PARTS) == [whole]


@pytest.mark.parametrize("parts", [WHOLE, IN_PARTS])
@pytest.mark.parametrize(("action", "cause"), [([0, 0, 2], "is outside"), ([0, 0, 0.5], "holds 0.5")])
def test_an_action_outside_the_space_is_never_sent(parts, action, cause):
    with pytest.raises(SpaceError, match=cause):
        replies(spaces.Discrete(2), {ROOT: np.array(action)}, parts)


@pytest.mark.parametrize("first", [WHOLE, IN_PARTS[:1]])
def test_a_row_cannot_be_answered_twice(first):
    with pytest.raises(NotOwed):
        replies(spaces.Discrete(2), {ROOT: np.zeros(3, np.int64)}, first + WHOLE)
