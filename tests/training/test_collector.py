"""Lag and back-pressure, with the test deciding when each client speaks and when the learner finishes."""

import numpy as np
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from simmaster.config.loading import load_config
from simmaster.master.batch import Batch
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT
from simmaster.stopwatch import Stopwatch
from simmaster.training.collector import Collector
from simmaster.training.setup import build_learner, build_trainer, resolve_for_spaces

SPACES = Spaces(spaces.Box(0, 1, (1,)), spaces.Discrete(2))


class Table:
    def __init__(self, clients, steps, **algorithm):
        tree = {"env": {"id": "unused", "count": clients}, "algorithm": algorithm, "run.steps": steps}
        config = resolve_for_spaces(load_config(tree, {"policy.network_kwargs.hidden": []}), SPACES)
        learner, withholding = build_learner(config, SPACES, torch.device("cpu")), Stopwatch()
        self.trainer = build_trainer(config, "default", learner, 0, 0, withholding)
        self.collector = Collector({"default": self.trainer}, 0, steps, withholding)
        self.batches, self.may_speak, self.started = [], set(range(clients)), set()
        self.trainer.learning.submit = lambda segments, elsewhere: self.batches.append(segments)

    @property
    def backlog(self):
        return len(self.batches) - self.trainer.learning.updates

    def speak(self, clients):
        if clients := sorted(self.may_speak & set(clients)):
            n, ids, never = len(clients), np.array(clients), np.zeros(len(clients), bool)
            first = np.array([client not in self.started for client in clients])
            self.may_speak -= set(clients)
            self.started |= set(clients)
            observation = {ROOT: np.float32(ids)[:, None]}
            self.collector.observe(Batch(ids, ids, observation, np.ones(n, np.float32), first, never, never, ~never))
        self.advance()

    def learn(self):
        if self.backlog:
            self.trainer.learning.updates += 1
        self.advance()

    def restart(self, clients):
        self.collector.forget(np.array(sorted(clients)))
        self.started -= clients
        self.may_speak |= clients
        self.advance()

    def advance(self):
        self.collector.advance(lambda batch, action: self.may_speak.update(batch.client.tolist()))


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
    trainer, restarted = table.trainer, 0
    for move, clients in script + [("speak", {0, 1, 2, 3}), ("learn", None)] * (3 * budget + 2):
        before, backlog = trainer.steps + trainer.in_flight, table.backlog
        table.learn() if move == "learn" else getattr(table, move)(clients)
        restarted += len(clients) if move == "restart" else 0
        if move == "speak" and backlog > max_lag:
            assert trainer.steps + trainer.in_flight == before
        # Every open segment may close at once, and the last barrier adds a step of each client.
        assert table.backlog <= max_lag + 2 + 4 * (length + 1) // batch_size
        assert table.may_speak or table.backlog or table.collector.finished
    assert table.collector.finished
    assert budget <= trainer.steps < budget + 4
    assert trainer.steps - restarted <= sum(batch.rows for batch in table.batches) <= trainer.steps
