from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PlainClient, wait_for
from toys import Toy

from simmaster import BatchedPredictor
from simmaster.window import PreviousEpisodeMaster, Sample, WindowMaster, WindowSimulator, window_loss
from simmaster.window.ring import SLOTS, Ring


def literal_gae(rewards, values, bootstrap):
    errors = [r + 0.99 * after - v for r, v, after in zip(rewards, values, [*values[1:], bootstrap], strict=True)]
    return sum((0.99 * 0.95) ** age * error for age, error in enumerate(errors))


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 700))
def test_a_draw_carries_its_steps_value_gae_and_weight(seed, steps):
    rng = np.random.default_rng(seed)
    rewards, values = rng.normal(size=steps) * (rng.random(steps) < 0.1), rng.normal(size=steps)
    ring = Ring(0.99, 0.95, rng)
    for reward, value in zip(rewards, values, strict=True):
        ring.push(reward, value)
    held = range(max(0, steps - SLOTS), steps)
    priority = {t: 0.01 + sum(0.99 ** (later - t) for later in np.flatnonzero(rewards) if later >= t) for t in held}
    draws = list(ring.draw(3.0))
    assert len(draws) == 2
    for idx, weight, value, gaelam in draws:
        expected = min(priority.values()) / priority[idx], values[idx], literal_gae(rewards[idx:], values[idx:], 3.0)
        assert (weight, value, gaelam) == pytest.approx(expected)


def test_draws_follow_priority():
    ring = Ring(0.99, 0.95, np.random.default_rng(0))
    for reward in (0, 1, 0):
        ring.push(reward, 0)
    counts = Counter(draw.idx for _ in range(5000) for draw in ring.draw(0))
    assert [counts[idx] / 10_000 for idx in range(3)] == pytest.approx(np.array([1.0, 1.01, 0.01]) / 2.02, abs=0.015)
    assert counts[2] > 0


def test_draining_retires_the_oldest_step_each_round_and_numbers_go_on():
    ring = Ring(0.99, 0.95, np.random.default_rng(0))
    for _ in range(30):
        ring.push(0, 0)
    drained = [draw.idx for draw in ring.drain(0)]
    assert len(drained) == 60
    assert all(idx >= position // 2 for position, idx in enumerate(drained))
    assert list(ring.draw(0)) == []
    ring.push(0, 0)
    assert [draw.idx for draw in ring.draw(0)] == [30, 30]


def tell_the_state(states):
    """The value is the state, so each sample shows whether both sides meant the same step."""
    return np.zeros(len(states), int), -states[:, 0], states[:, 0]


class Numbering(Toy):
    def observe(self):
        return np.float32([self.total])


class Simulator(WindowSimulator):
    def _build_player(self):
        return Numbering(length=self.length)


@pytest.mark.parametrize("length", [3, 620])
def test_both_sides_agree_on_every_slot_across_episodes_and_wraps(pipes, length):
    feeds = []

    class Noting(WindowMaster):
        def _window_sample(self, ident, idx, weight, value, gaelam):
            feeds.append((idx, value))
            super()._window_sample(ident, idx, weight, value, gaelam)

    simulator = Simulator(0, *pipes)
    simulator.length = length
    with BatchedPredictor(tell_the_state) as predictor, Noting(*pipes, predictor) as master:
        simulator.start()
        batch = master.take(4000)
        simulator.terminate()
    assert master.dropped_feeds == master.dropped_messages == 0
    assert max(feeds)[0] > SLOTS
    assert all(idx == value for idx, value in feeds)
    assert (batch.state[:, 0] == batch.value).all()
    assert (batch.log_prob == -batch.value).all()
    assert batch.weight.min() < batch.weight.max() == 1


def play(client, states, **ending):
    for reward, state in zip([None, *[1] * len(states)], states[:-1], strict=False):
        assert client.ask("request", [state], reward, False) == [0, state]
    client.send("request", [states[-1]], 1, True, ending)


@pytest.mark.parametrize(("truncated", "bootstrap"), [(False, 0), (True, 9)])
def test_segments_have_weight_one_and_feeds_may_follow_the_episode(context, pipes, truncated, bootstrap):
    with BatchedPredictor(tell_the_state) as predictor, WindowMaster(*pipes, predictor, segment_steps=2) as master:
        client = PlainClient(context, pipes)
        play(client, [5.0, 6.0, 7.0, 9.0], truncated=truncated)
        for idx in (2, 3, 2 + SLOTS):
            client.send("feed", idx, 0.5, 0.25, -2)
        batch = master.take(4)
        wait_for(lambda: master.dropped_feeds == 2)
    gaes = [literal_gae([1, 1], [5, 6], 7), literal_gae([1], [6], 7), literal_gae([1], [7], bootstrap)]
    assert batch.gaelam.tolist() == pytest.approx([*gaes, -2], rel=1e-5)
    assert (batch.state[:, 0].tolist(), batch.weight.tolist()) == ([5, 6, 7, 7], [1, 1, 1, 0.5])


def test_the_master_follows_a_clients_step_numbers_after_an_unnoticed_restart(context, pipes):
    with BatchedPredictor(tell_the_state) as predictor, WindowMaster(*pipes, predictor) as master:
        client = PlainClient(context, pipes)
        play(client, [5.0, 6.0, 9.0])
        master.take(2)
        for step in range(2):
            client.ask("request", [20.0 + step], 0, False, {"info": {"window_step": step}})
        client.send("feed", 0, 1, 0, 0)
        assert master.take(1).state.item() == 20


def test_the_previous_episode_is_replayed_five_rows_a_step(context, pipes):
    with (
        BatchedPredictor(tell_the_state) as predictor,
        PreviousEpisodeMaster(*pipes, predictor, segment_steps=1) as master,
    ):
        client = PlainClient(context, pipes)
        play(client, [5.0, 6.0, 9.0])
        master.take(2)
        client.ask("request", [1.0], 0, False)
        replayed, kept = master.take(5), master.clients[b"plain"].prev_episode
    assert [row.gaelam for row in kept] == pytest.approx([literal_gae([1, 1], [5, 6], 0), literal_gae([1], [6], 0)])
    assert set(replayed.value) <= {5, 6}
    assert master._samples.empty()


def test_a_full_queue_does_not_keep_the_master_from_stopping(context, pipes):
    with BatchedPredictor(tell_the_state) as predictor, WindowMaster(*pipes, predictor, queue_size=1) as master:
        play(PlainClient(context, pipes), [1.0, 2.0, 3.0, 4.0])
        wait_for(master._samples.full)
    with pytest.raises(RuntimeError, match="not running"):
        master.take(2)


def test_the_loss_clips_the_weighted_advantage_and_weights_the_value():
    batch = Sample(None, None, np.zeros(2), np.array([0.5, 0.5]), np.array([1.0, 1.0]), np.array([8.0, -1.0]))
    loss = window_loss(batch, torch.tensor([2.0, 1.0]).log(), torch.tensor([7.0, 0.0]), torch.tensor([3.0, 3.0]))
    assert loss.item() == pytest.approx((-1.2 * 1 + 0.5) / 2 + 0.5 * (0.5 * 2**2 + 0) / 2 - 0.01 * 3)
