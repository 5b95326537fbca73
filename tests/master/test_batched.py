"""The master against a simulator played by hand, over real sockets."""

import queue
import time

import numpy as np
import pytest
from gymnasium import spaces
from support import wait_for

from simmaster import ConfigError, SimulatorMaster
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.wire import messages
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.codec import dumps, loads

SPACES = Spaces(spaces.Box(0, 9, (1,)), spaces.Discrete(100))


class Recording(SimulatorMaster):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.batches, self.lost = queue.Queue(), []

    def _on_batch(self, batch):
        self.batches.put(batch)

    def _connection_removed(self, connection, reason):
        self.lost.append((connection.name, reason))

    def next(self):
        return self.batches.get(timeout=30)


class ByHand:
    def __init__(self, context, pipes, name=b"sim", incarnation=0, groups=((0, 1),)):
        self.name, self.incarnation = name, incarnation
        line = ClientSockets(context, MasterEndpoint(pipes), name)
        self.push, self.dealer = line.push, line.dealer
        self.dealer.send(messages.encode(messages.Hello(incarnation, [list(g) for g in groups], SPACES.describe())))
        self.run = self.receive().run

    def receive(self):
        assert self.dealer.poll(30_000)
        return messages.parse(loads(self.dealer.recv()))

    def send(self, sequence, **changes):
        fields = {
            "simulator": self.name,
            "run": self.run,
            "incarnation": self.incarnation,
            "group": 0,
            "sequence": sequence,
            "observation": {ROOT: np.float32([[1], [2]])},
            "reward": np.float32([3, 4]),
            "flags": np.full(2, 0 if sequence else messages.FIRST, np.uint8),
        }
        self.push.send(dumps({"kind": "states", "version": 1, **fields, **changes}))


def test_states_become_a_batch_and_actions_come_back(context, pipes):
    with Recording(*pipes) as master:
        simulator = ByHand(context, pipes)
        simulator.send(0)
        first = master.next()
        assert (first.first.tolist(), first.acted.tolist()) == ([True, True], [False, False])
        master.reply_batch(first, [5, 6])
        assert simulator.receive().action[ROOT].tolist() == [5, 6]

        flags = np.uint8([0, messages.FIRST | messages.TRUNCATED])
        simulator.send(1, flags=flags, final_observation={ROOT: np.float32([[9]])}, episodes=[[1, 4.0, 1]])
        batch = master.next()
    assert (batch.reward.tolist(), batch.truncated.tolist()) == ([3, 4], [False, True])
    assert batch.final_observation[ROOT][1] == 9
    assert batch.episodes == ((batch.client[1], 4.0, 1, {}, None, "default"),)


def test_a_groups_actions_are_gathered_from_separate_replies(context, pipes):
    with Recording(*pipes) as master:
        simulator = ByHand(context, pipes)
        simulator.send(0)
        batch = master.next()
        master.reply_batch(batch.select(np.array([False, True])), [8])
        master.reply_batch(batch.select(np.array([True, False])), [7])
        assert simulator.receive().action[ROOT].tolist() == [7, 8]


def test_a_late_reply_does_not_reach_a_restarted_simulator(context, pipes):
    with Recording(*pipes) as master:
        old = ByHand(context, pipes)
        old.send(0)
        stale = master.next()
        new = ByHand(context, pipes, incarnation=1)
        new.send(0)
        fresh = master.next()
        assert master.lost == [(b"sim", "it started again")]
        assert sorted(fresh.client) == sorted(stale.client)
        master.reply_batch(stale, [1, 1])
        master.reply_batch(fresh, [2, 2])
        assert new.receive().action[ROOT].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "protocol version 2"),
        ({"run": "earlier"}, "not been welcomed"),
        ({"incarnation": 5}, "not been welcomed"),
        ({"group": 1}, "no group 1"),
        ({"reward": [1, 2]}, "not of type ndarray"),
        ({"reward": np.float32([np.nan, 0])}, "finite"),
        ({"observation": {ROOT: np.zeros((2, 3), np.float32)}}, "float32[2, 3], not float32[2, 1]"),
        ({"flags": np.uint8([0, 0])}, "must begin one and end none"),
        ({"action_mask": np.ones((2, 99), bool)}, "the action mask is not bool[2, "),
        ({"episodes": [[5, 1.0, 1]]}, "not an episode"),
    ],
)
def test_a_bad_message_is_dropped_counted_and_logged(context, pipes, caplog, changes, cause):
    with Recording(*pipes) as master:
        simulator = ByHand(context, pipes)
        simulator.send(0, **changes)
        simulator.send(0)
        assert len(master.next()) == 2
        if cause != "not been welcomed":  # Otherwise it was not this simulator's message.
            assert cause in simulator.receive().error
    assert master.dropped_messages == 1
    assert cause in caplog.text


def test_the_deadline_runs_only_once_actions_are_sent(context, pipes):
    with Recording(*pipes, timeout_seconds=0.5) as master:
        withheld = ByHand(context, pipes, b"withheld")
        withheld.send(0)
        master.next()
        answered = ByHand(context, pipes, b"answered")
        answered.send(0)
        master.reply_batch(master.next(), [0, 0])
        wait_for(lambda: master.lost)
    assert [name for name, _ in master.lost] == [b"answered"]


def test_a_slow_hook_expires_nobody(context, pipes):
    class Slow(Recording):
        def _on_batch(self, batch):
            self.reply_batch(batch, [0, 0])
            time.sleep(1.5)

    with Slow(*pipes, timeout_seconds=0.5) as master:
        simulator = ByHand(context, pipes)
        for sequence in range(3):
            simulator.send(sequence)
            assert simulator.receive().sequence == sequence
        assert master.lost == []


def test_a_hooks_exception_stops_the_master_and_is_raised_by_join(context, pipes):
    master = type("Raising", (SimulatorMaster,), {"_on_batch": lambda self, batch: 1 / 0})(*pipes)
    master.start()
    ByHand(context, pipes).send(0)
    with pytest.raises(ZeroDivisionError):
        master.join(30)
    assert isinstance(master.error, ZeroDivisionError)


def test_an_address_that_cannot_be_bound_is_named(pipes):
    with pytest.raises(ConfigError, match="cannot listen on nonsense"):
        SimulatorMaster(pipes.c2s, "nonsense")
