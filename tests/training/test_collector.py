"""The collector with no socket. For lag and back-pressure, the test decides when clients and the learner finish."""

import copy
import threading

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from support import group_of

from simmaster.config.loading import load_config
from simmaster.master.batch import Batch, Episode
from simmaster.master.connection import RowReader
from simmaster.spaces.description import Spaces
from simmaster.spaces.infos import InfoColumns
from simmaster.spaces.leaves import ROOT
from simmaster.training.collecting import build_actor
from simmaster.training.collector import Collector, Hooks
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.method import PolicySpec, resolve_for_spaces
from simmaster.training.on_policy import OnPolicy

SPACES = Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))


def actor_for(both, clients, **algorithm):
    config = load_config({"env": {"id": "unused", "count": clients}, "algorithm": algorithm})
    spec = PolicySpec(resolve_for_spaces(config, both), both)
    return build_actor(spec, OnPolicy().build_learner(spec, torch.device("cpu"), None))


class Table:
    """A source of batches that the test drives, and a learner that never runs."""

    def __init__(self, clients, steps, **algorithm):
        self.actor = actor_for(SPACES, clients, **algorithm)
        self.collector = Collector({"default": self.actor}, EpisodeStats(["default"], 1), 0, steps)
        self.batches, self.may_speak, self.started = [], set(range(clients)), set()
        self.learner, submit = self.actor.learner, self.actor.learner.submit
        self.learner.submit = lambda segments, elsewhere: self.batches.append(segments) or submit(segments)

    @property
    def backlog(self):
        return len(self.batches) - self.learner.batches

    def speak(self, clients):
        batches = []
        if clients := sorted(self.may_speak & set(clients)):
            n, ids, never = len(clients), np.array(clients), np.zeros(len(clients), bool)
            first = np.array([client not in self.started for client in clients])
            self.may_speak -= set(clients)
            self.started |= set(clients)
            observation = {ROOT: np.float32(ids)[:, None]}
            batches = [Batch(ids, ids, observation, np.ones(n, np.float32), first, never, never, ~never)]
        self.collector.step(batches, self, Hooks())

    def learn(self):
        if self.backlog:
            self.learner.batches += 1
        self.speak([])

    def restart(self, clients):
        self.collector.forget(np.array(sorted(clients)))
        self.started -= clients
        self.may_speak |= clients
        self.speak([])

    def reply_batch(self, batch, actions):
        self.may_speak.update(batch.client.tolist())


class InProcess:
    """A source that steps a group of environments itself."""

    def __init__(self, group):
        self.group, self.reader, self.arrived = group, RowReader(group.spaces, InfoColumns()), []
        self.report(group.reset(), starting=True)

    def report(self, step, starting):
        clients = np.arange(self.group.size)
        batch = self.reader.read(copy.deepcopy(step.rows), clients, clients, np.full(len(clients), starting))
        batch.episodes = tuple(Episode(*episode[:4]) for episode in step.episodes)
        self.arrived.append(batch)

    def reply_batch(self, batch, actions):
        self.report(self.group.step(actions), starting=False)

    def client_name(self, client):
        return f"here-{client}"


def test_a_group_in_this_process_is_learned_from_with_no_socket():
    with group_of("CartPole-v1", range(16)) as group:
        actor, source, updated = actor_for(group.spaces, 16, lr=3e-3, max_lag=0), InProcess(group), threading.Event()
        collector = Collector({"default": actor}, EpisodeStats(["default"], 20), 0, 5120)
        actor.learner.start(updated.set, collector.withholding)
        try:
            while not collector.finished and actor.learner.error is None:
                if not source.arrived:
                    assert updated.wait(60)
                    updated.clear()
                batches, source.arrived = source.arrived, []
                collector.step(batches, source, Hooks())
        finally:
            actor.learner.stop()
    assert (collector.steps, actor.learner.learned_steps) == (5120, 5120)
    assert collector.stats.mean("default") > 45  # Random play scores about 22.
    assert {record["client"] for record in collector.stats.take()} == {f"here-{n}" for n in range(16)}


def test_acting_runs_one_batch_ahead_then_waits_for_the_learner():
    table = Table(4, 1000, segment_steps=5, max_lag=1)
    for _ in range(100):
        table.speak(range(4))
    assert ([batch.rows for batch in table.batches], table.may_speak) == ([20, 20], set())
    table.learn()
    assert table.may_speak == {0, 1, 2, 3}


def test_a_silent_client_blocks_nobody_and_its_old_rows_are_kept():
    table = Table(2, 1000, segment_steps=4, max_lag=1)
    table.speak([0, 1])
    for _ in range(41):
        table.speak([0])
        table.learn()
    assert [batch.observation[ROOT].max() for batch in table.batches] == [0] * 5
    for _ in range(4):
        table.speak([0, 1])
    assert (table.batches[-1].observation[ROOT] == 1).sum() == 4


def test_without_lag_open_segments_are_closed_and_nobody_acts_during_the_update():
    table = Table(2, 1000, segment_steps=4, max_lag=0)
    table.speak([0, 1])
    for _ in range(20):
        table.speak([0])
    assert table.batches == []  # Client 1's action is still in flight.
    table.speak([1])
    assert sorted(table.batches[0].valid.sum(0)) == [1, 3, 4]
    assert table.may_speak == set()


moves = st.tuples(st.sampled_from(["speak"] * 8 + ["learn", "restart"]), st.sets(st.integers(0, 3), min_size=1))


@settings(max_examples=60)
@given(st.integers(0, 2), st.integers(1, 6), st.integers(1, 30), st.integers(1, 150), st.lists(moves, max_size=100))
def test_any_order_of_events_keeps_the_bounds_and_ends_on_budget(max_lag, length, batch_size, budget, script):
    table = Table(4, budget, segment_steps=length, batch_size=batch_size, max_lag=max_lag)
    actor, restarted = table.actor, 0
    for move, clients in script + [("speak", {0, 1, 2, 3}), ("learn", None)] * (3 * budget + 2):
        before, backlog = actor.steps + actor.in_flight, table.backlog
        table.learn() if move == "learn" else getattr(table, move)(clients)
        restarted += len(clients) if move == "restart" else 0
        if move == "speak" and backlog > max_lag:
            assert actor.steps + actor.in_flight == before
        # Every open segment may close at once, and the last barrier adds a step of each client.
        assert table.backlog <= max_lag + 2 + 4 * (length + 1) // batch_size
        assert table.may_speak or table.backlog or table.collector.finished
    assert table.collector.finished
    assert budget <= actor.steps < budget + 4
    assert actor.steps - restarted <= sum(batch.rows for batch in table.batches) <= actor.steps
