"""The plain forms, over real sockets."""

import gc
import pickle
import queue
import threading
import time

import msgpack
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from support import PlainClient, free_port, wait_for

from simmaster import SimulatorMaster, dumps, loads
from simmaster.master import clients
from simmaster.wire.codec import is_compressed


class Echo(SimulatorMaster):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.events = []

    def _on_state(self, state, ident):
        self.events.append("state")
        self.reply(ident, state)

    def _on_datapoint(self, ident):
        self.events.append("datapoint")

    def _on_client_lost(self, ident):
        self.events.append(("lost", self.clients[ident].ident))

    def _window_sample(self, *feed):
        self.events.append(feed)


class Silent(Echo):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.asked = queue.Queue()

    def _on_state(self, state, ident):
        self.asked.put(self.clients[ident])


def test_the_hooks_take_any_state_and_text_idents(context, pipes):
    with Echo(*pipes):
        client = PlainClient(context, pipes)
        client.ident = "plain"
        assert client.ask("request", {"text": "hi", "ragged": [[1], []]}, None, 0) == {
            "text": "hi",
            "ragged": [[1], []],
        }
        assert client.ask("request", 1, False) == "request"  # Four elements are tensorpack's form, whatever the state.


def test_a_reply_is_held_for_a_dealer_that_connects_late(context, pipes):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes, connect_dealer=False)
        client.send("request", 7, None, False)
        wait_for(lambda: master.events)
        client.dealer.connect(pipes.s2c)
        assert client.receive() == 7


def test_replies_are_compressed_only_for_clients_that_compress(context, pipes):
    class Wordy(SimulatorMaster):
        def _on_state(self, state, ident):
            self.send_queue.put([ident, dumps(bytes(5000))])

    with Wordy(*pipes):
        client = PlainClient(context, pipes)
        client.send("request", 1, None, False)
        assert msgpack.unpackb(client.receive_bytes()) == bytes(5000)
        client.send("request", bytes(5000), 0, False)
        assert is_compressed(client.receive_bytes())


def test_a_nil_reward_in_mid_episode_is_a_restart(context, pipes):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        for reward in (None, 1, None):
            client.ask("request", 0, reward, False)
    assert master.events == ["state", "datapoint", "state", ("lost", b"plain"), "state"]


def test_a_second_request_is_a_restart_and_the_late_reply_is_dropped(context, pipes):
    with Silent(*pipes) as master:
        PlainClient(context, pipes, connect_dealer=False).send("old", 0, False)
        old = master.asked.get(timeout=60)
        client = PlainClient(context, pipes)
        client.send("new", 0, False)
        new = master.asked.get(timeout=60)
        master.reply(old, "stale")
        master.reply(new, "fresh")
        assert client.receive() == "fresh"
    assert master.events == [("lost", b"plain")]


def test_silent_clients_are_forgotten_in_mid_episode_and_between_episodes(context, pipes):
    with Echo(*pipes, timeout_seconds=1) as master:
        PlainClient(context, pipes, b"a").ask("request", 0, None, False)
        between = PlainClient(context, pipes, b"b")
        between.ask("request", 0, None, False)
        between.send("request", 0, 1, True)
        wait_for(lambda: not master.clients)
    assert {("lost", b"a"), ("lost", b"b")} < set(master.events)


def test_a_feed_reaches_its_hook_and_gets_no_answer(context, pipes):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        client.ask("request", "first", None, False)
        client.send("feed", 501, 0.5, 2, -1.5)
        assert client.ask("request", "second", 0, False) == "second"
    assert master.events[1] == (b"plain", 501, 0.5, 2.0, -1.5)


def test_a_state_that_is_never_answered_gets_a_warning_that_names_the_client(context, pipes, caplog):
    with Silent(*pipes) as master:
        master.unanswered_seconds = 0.3
        PlainClient(context, pipes, b"forgotten").send("request", 0, None, False)
        wait_for(lambda: "no reply for 0.3 s to ['forgotten']" in caplog.text)


def test_a_second_reply_is_dropped_with_a_warning(context, pipes, caplog):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        client.ask("request", 1, None, False)
        master.reply(b"plain", "again")
        wait_for(lambda: "not waiting for one" in caplog.text)
        assert client.ask("request", 2, 0, False) == 2


def test_on_batch_takes_dict_states_and_clients_whose_shapes_differ(context, pipes):
    everyone_sent = threading.Event()

    class Summing(SimulatorMaster):
        def _on_batch(self, batch):
            everyone_sent.wait(60)
            time.sleep(0.05)  # So that the others arrive together.
            self.reply_batch(batch, batch.states["a/b"]["x"].sum(1, keepdims=True))

    with Summing(*pipes):
        players = [PlainClient(context, pipes, b"c%d" % size) for size in range(1, 5)]
        for size, player in enumerate(players, 1):
            player.send("request", {"a/b": {"x": [1] * size}}, None, False)
        everyone_sent.set()
        assert [player.receive() for player in players] == [[1], [2], [3], [4]]


nested = []
for _ in range(40):
    nested = [nested]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (["request", 0], "list of 3 elements"),
        (["ask", 0, 0, False], "has 'ask' second"),
        (["feed", 0, 0, 0], 'a "feed" has 6'),
        (["feed", 1.5, 0, 0, 0], "not a whole number"),
        (["request", 0, "1", False], "the reward is '1'"),
        (["request", 0, float("nan"), False], "the reward is nan"),
        (["request", 0, 0, False, []], "not a map"),
        (["request", 0, 0, False, {"truncated": True}], "set both"),
        (["request", 0, 0, False, {"action_mask": [0]}], "at least one set"),
        (["request", nested, 0, False], "more than 32 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_sender_of_a_bad_message_is_told_and_may_carry_on(context, pipes, caplog, fields, cause):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        client.ask("request", 1, None, False)
        assert cause in client.ask(*fields)["error"]
        assert client.ask("request", 2, 0, False) == 2
    assert (master.dropped_messages, master.events) == (1, ["state", "datapoint", "state"])
    assert cause in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([0, float("nan"), True], "the reward is nan"),
        ([[0, 0], None], "a request needs 5 elements"),
        ([0, 0, "yes"], "is_over is 'yes'"),
        ([0, None, True], "cannot end before its first action"),
        ([None, 0, True, {"truncated": True}], "needs its last state"),
    ],
)
def test_a_refused_ending_never_joins_two_episodes(context, pipes, fields, cause):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        client.ask("request", 1, None, False)
        assert cause in client.ask("request", *fields)["error"]
        client.ask("request", 2, 0, False)
    assert master.events == ["state", ("lost", b"plain"), "state"]


def test_a_lost_client_may_finish_its_episode_and_come_back(context, pipes):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        client.send("request", 1, 1, True)
        client.send("feed", 0, 1, 0, 0)
        assert client.ask("request", 2, 0, False) == 2
    assert master.dropped_messages == 2


def test_given_spaces_the_hooks_see_only_states_that_fit(context, pipes):
    with Echo(*pipes, spaces=(Discrete(3), Discrete(3))) as master:
        assert "outside Discrete(3)" in PlainClient(context, pipes).ask(3, 0, False)["error"]
    assert master.events == []


def test_the_sender_of_an_object_array_is_told(context, pipes):
    array = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": b"not unpickled"}
    with Echo(*pipes):
        assert "dtype '|O'" in PlainClient(context, pipes).ask("request", array, None, False)["error"]


def test_a_flood_is_counted_in_full_and_logged_in_brief(context, pipes, caplog):
    with Echo(*pipes) as master:
        client = PlainClient(context, pipes)
        for _ in range(2000):
            client.push.send(b"\xc1")
        assert client.ask("request", np.arange(3), None, False).tolist() == [0, 1, 2]
    assert master.dropped_messages == 2000
    assert 1 <= len(caplog.records) < 30


def test_clients_beyond_the_limit_are_refused(context, pipes, monkeypatch):
    monkeypatch.setattr(clients, "MAX_CLIENTS", 2)
    with Echo(*pipes):
        replies = [PlainClient(context, pipes, name).ask(0, 0, False) for name in (b"a", b"b", b"c")]
    assert replies[:2] == [0, 0]
    assert "at most 2 clients" in replies[2]["error"]


def test_a_stopped_master_frees_its_addresses(context, pipes):
    for _ in range(2):
        with Echo(*pipes):
            client = PlainClient(context, pipes)
            client.send(5, 0, False)
            assert loads(client.receive_bytes()) == 5
            client.dealer.close()


def test_a_master_that_is_dropped_unstarted_frees_its_addresses():
    pipes = f"tcp://127.0.0.1:{(port := free_port())}", f"tcp://127.0.0.1:{port + 1}"
    Echo(*pipes)
    gc.collect()
    Echo(*pipes).stop()


def test_a_reply_to_a_clients_number_is_refused(pipes):
    with Echo(*pipes) as master, pytest.raises(TypeError, match="takes an ident or a ClientState, not 0"):
        master.reply(0, "action")


@pytest.mark.parametrize(
    ("socket", "data", "cause"),
    [
        ("push", dumps([b"other", "request", 0, None, False]), "no DEALER to answer 'other' on: it must have that"),
        ("push", dumps({"ident": "plain", "state": 0}), "A plain request is a list"),
        ("push", b'["plain", "request", 0, null, false]', "It looks like JSON"),
        ("dealer", dumps([b"plain", "request", 0, None, False]), "requests go by the PUSH socket"),
    ],
)
def test_a_first_simulators_mistakes_are_named(context, pipes, caplog, monkeypatch, socket, data, cause):
    monkeypatch.setattr("simmaster.master.sockets._UNREACHED_WARNING_SECONDS", 0.2)
    with Echo(*pipes):
        getattr(PlainClient(context, pipes), socket).send(data)
        wait_for(lambda: cause in caplog.text)


def test_a_hook_that_holds_up_the_end_is_shown(context, pipes, caplog):
    class Waiting(SimulatorMaster):
        unanswered_seconds = 0.1

        def _on_state(self, state, ident):
            wait_for(lambda: "in _on_state" in caplog.text)

    with Waiting(*pipes) as master:
        PlainClient(context, pipes).send("request", 0, None, False)
        wait_for(lambda: master.clients)
    assert "cannot end until its hook returns" in caplog.text


def test_a_pickle_is_refused_with_the_way_to_make_tensorpack_send_msgpack(context, pipes, caplog):
    with Echo(*pipes) as master:
        PlainClient(context, pipes).push.send(pickle.dumps((b"simulator-0", np.zeros(4), 0, False), protocol=-1))
        wait_for(lambda: "dropped a message" in caplog.text)
    assert "TENSORPACK_SERIALIZE=msgpack" in caplog.text
    assert not master.events


def test_a_client_is_answered_after_only_a_few_of_a_flooding_clients_messages(context):
    class Counting(SimulatorMaster):
        def _window_sample(self, *feed):
            feeds.append(feed)

        def _on_batch(self, batch):
            if b"honest" in self.idents(batch):
                heard.append(len(feeds))
            self.reply_batch(batch, np.zeros(len(batch), int))

    feeds, heard, pipes = [], [], ("ipc://c2s", "ipc://s2c")
    with Counting(*pipes) as master:
        honest, flooder = PlainClient(context, pipes, b"honest"), PlainClient(context, pipes, b"flooder")
        for client in (honest, flooder):
            client.ask(0, 0, False)
        is_held, go_on = threading.Event(), threading.Event()
        master.call_soon(lambda: (is_held.set(), go_on.wait(60)))
        assert is_held.wait(60)
        for _ in range(500):
            flooder.send("feed", 0, 1.0, 0.0, 0.0)
        honest.send(0, 0, False)
        time.sleep(0.5)  # ZeroMQ gives no sign of when it has queued them.
        go_on.set()
        honest.receive()
        wait_for(lambda: len(feeds) == 500)
    assert heard[1] <= 20
