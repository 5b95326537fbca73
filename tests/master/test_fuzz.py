"""Whatever arrives, the master's handling raises nothing and a sound client is still served."""

import math
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from simmaster import SimulatorMaster, dumps, loads
from simmaster.master import master as master_module
from simmaster.master.sockets import Arrival
from simmaster.spaces.description import Spaces

SPACES = Spaces(spaces.Box(-1, 1, (2,)), spaces.Discrete(2))
ROW = np.zeros((1, 2), np.float32)


class FakeSockets:
    """Stands in for the sockets, so that thousands of cases take seconds."""

    drained = True

    def __init__(self, pipes, keys):
        self.pipes, self.inbox, self.sent = pipes, [], defaultdict(list)
        FakeSockets.latest = self

    def receive(self, seconds):
        while self.inbox:
            yield Arrival(*self.inbox.pop(0))

    def send(self, connection, message):
        self.sent[connection].append(loads(message))

    notify = send

    def forget(self, connection):
        pass


class PerClient(SimulatorMaster):
    def _on_state(self, state, ident):
        connection = self._wire.table.places[ident][0]
        self._wire.reply(ident, connection._actions.read(connection._actions.zeros(1), 0) if b"/" in ident else 1)


class Batched(SimulatorMaster):
    def _on_batch(self, batch):
        assert len(set(batch.client)) == len(batch)
        assert np.isfinite(batch.reward).all()
        self.reply_batch(batch, np.ones(len(batch), int))


class Checked(Batched):
    def __init__(self, *pipes):
        super().__init__(*pipes, spaces=SPACES)

    def _on_batch(self, batch):
        assert batch.states.shape[1:] == (2,)
        assert np.isfinite(batch.states).all()
        assert batch.action_mask is None or batch.action_mask.shape[1:] == (2,)
        super()._on_batch(batch)


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([0, 1, -1, 2**63, math.nan, math.inf, 1e300, "request", "feed", "", b"a", b"sim", "sim/0"])
    | hnp.arrays(st.sampled_from(["f4", "f8", "u1", "?"]), hnp.array_shapes(min_dims=0, min_side=0, max_side=2)),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "type", "n", 0]), inner, max_size=2)
    ),
    max_leaves=4,
)


def sound_messages(run):
    states = {"kind": "states", "version": 1, "simulator": b"sim", "run": run, "incarnation": 0, "group": 0}
    states |= {"observation": {"": ROW}, "reward": np.float32([0]), "seconds": 0.0}
    ending = {"flags": np.uint8([5]), "final_observation": {"": ROW}, "episodes": [[0, 1.0, 1]]}
    return [
        {"kind": "hello", "version": 1, "incarnation": 0, "groups": [[0]], "spaces": SPACES.describe()},
        {**states, "sequence": 0, "flags": np.uint8([1])},
        {**states, "sequence": 1, **ending},
        [b"a", "request", [0, 0], None, False],
        [b"a", "request", [0, 0], 1, False, {"action_mask": [1, 0], "info": {}}],
        [b"a", "request", [0, 0], 1, True, {"truncated": True}],
        [b"a", "request", None, 1, True],
        [b"a", [0, 0], 1, True],
        [b"a", "feed", 0, 1, 0, 0],
    ]


def damaged(message, data):
    """The message with one part, at any depth, replaced or removed."""
    if not isinstance(message, dict | list) or not message or data.draw(st.integers(0, 9)) == 9:
        return data.draw(anything)
    message = message.copy()
    key = data.draw(st.sampled_from(list(message) if isinstance(message, dict) else range(len(message))))
    if data.draw(st.integers(0, 9)) == 9:
        del message[key]
    else:
        message[key] = damaged(message[key], data)
    return message


@pytest.mark.parametrize("kind", [PerClient, Batched, Checked])
@settings(max_examples=150)
@given(st.data())
def test_no_sequence_of_messages_harms_the_master_or_a_sound_client(kind, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(master_module, "MasterSockets", FakeSockets)
        master, sockets = kind("", ""), FakeSockets.latest
    master.reply_batch = lambda batch, actions: master._wire.reply_batch(batch, {"": actions})
    sound = sound_messages(master._wire.table.run)
    script = [0, 1, 2, 3, *data.draw(st.lists(st.integers(0, len(sound) - 1), min_size=4, max_size=8))]
    for index in script:
        message = damaged(sound[index], data) if data.draw(st.integers(0, 2)) == 2 else sound[index]
        sockets.inbox.append((b"sim" if index == 0 else None, dumps(message)))
        if data.draw(st.booleans()):
            master._wire.turn(math.inf)
    sockets.inbox.append((None, dumps([b"sound", "request", [0.5, 0.5], None, False])))
    master._wire.turn(math.inf)
    assert sockets.sent[b"sound"] == [1]
    assert "reading it raised" not in str(sockets.sent)  # Every refusal names its cause.


def sound_games(run):
    def seats(flags, seat):
        numbers = {"environment": np.int64([0]), "seat": np.int64([seat]), "game": np.int64([7])}
        final = {"final_observation": {"": ROW}} if flags > 1 else {}
        return {"observation": {"": ROW}, "reward": np.float32([0]), "flags": np.uint8([flags]), **numbers, **final}

    games = {"kind": "games", "version": 1, "simulator": b"sim", "run": run, "incarnation": 0, "group": 0}
    roles = dict.fromkeys("ab", SPACES.describe())
    ending = {"roles": {"a": seats(5, 0), "b": seats(2, 1)}, "episodes": [[0, "b", "B", 1.0, 1, {}]]}
    return [
        {"kind": "hello", "version": 1, "incarnation": 0, "groups": [[0]], "roles": roles},
        {**games, "sequence": 0, "roles": {"a": seats(1, 0)}},
        {**games, "sequence": 1, "roles": {"b": seats(1, 1)}},
        {**games, "sequence": 2, **ending},
    ]


@settings(max_examples=300)
@given(st.integers(0, 3), st.data())
def test_a_damaged_message_of_a_game_is_taken_or_can_be_corrected(damaged_index, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(master_module, "MasterSockets", FakeSockets)
        master, sockets = Batched("", ""), FakeSockets.latest
    master.reply_batch = lambda batch, actions: master._wire.reply_batch(batch, {"": actions})

    def replies(message, sender):
        sockets.inbox.append((sender, dumps(message)))
        sockets.sent.clear()
        master._wire.turn(math.inf)
        assert "reading it raised" not in str(sockets.sent)
        return [reply["kind"] for reply in sockets.sent[b"sim"]]

    for index, message in enumerate(sound_games(master._wire.table.run)):
        sender, answer = (None, "actions") if index else (b"sim", "welcome")
        if index == damaged_index and replies(damaged(message, data), sender) == [answer]:
            return
        assert replies(message, sender) == [answer]


def nested(value, depth):
    return value if depth == 0 else [nested(value, depth - 1)]


def hello(groups=([0],), **spaces):
    return {"kind": "hello", "version": 1, "incarnation": 0, "groups": groups, "spaces": SPACES.describe() | spaces}


@pytest.mark.parametrize(
    ("kind", "message", "cause"),
    [
        (Checked, [b"sim", ["a" * 100_000, *[0] * 100_000], 0, False], "not numbers"),
        (Checked, [b"sim", np.float64([0, 1e300]), 0, False], "not finite"),
        (Checked, hello(observation={"type": "box", "shape": [2**24]}), "this master's are"),
        (Batched, [b"sim", nested(np.zeros((1,) * 32), 32), 0, False], "not numbers"),
        (Batched, hello(action={"type": "box", "shape": [1], "dtype": nested(0, 400)}), "not a dtype"),
        (Batched, hello([list(range(20_000))], action={"type": "box", "shape": [2**20]}), "actions would take"),
    ],
    ids=range(6),
)
def test_a_small_message_that_asks_for_much_is_refused(monkeypatch, kind, message, cause):
    monkeypatch.setattr(master_module, "MasterSockets", FakeSockets)
    master, sockets = kind("", ""), FakeSockets.latest
    sockets.inbox.append((b"sim" if isinstance(message, dict) else None, dumps(message)))
    master._wire.turn(math.inf)
    assert cause in sockets.sent[b"sim"][0]["error"]


def test_a_restart_within_one_turn_gets_one_reply(monkeypatch):
    monkeypatch.setattr(master_module, "MasterSockets", FakeSockets)
    master, sockets = Batched("", ""), FakeSockets.latest
    master.reply_batch = lambda batch, actions: master._wire.reply_batch(batch, {"": batch.states})
    sockets.inbox += [(None, dumps([b"a", state, 0, False])) for state in (1, 2)]
    master._wire.turn(math.inf)
    assert sockets.sent[b"a"] == [2]
