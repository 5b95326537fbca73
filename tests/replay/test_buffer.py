"""The replay buffer holds what a plain list of transitions would, whoever acts, ends an episode or is lost."""

from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from replayed import transitions

from simmaster.config.off_policy import OffPolicyConfig
from simmaster.envs.stacks import Stack
from simmaster.replay.buffer import ReplayBuffer, SavedPart
from simmaster.replay.priorities import Priorities
from simmaster.replay.sampling import Sampler
from simmaster.spaces.description import Spaces

SPACES = Spaces(
    spaces.Dict(film=spaces.Box(0, 255, (2, 3), np.uint8), serial=spaces.Box(0, 1e9, (), np.float64)),
    spaces.Discrete(2),
)
STACKS = {"/film": Stack(2, 3, 1)}
GAMMA = 0.5
EVENTS = st.lists(
    st.tuples(st.integers(0, 2), st.sampled_from(["step"] * 8 + ["terminate", "truncate", "lose", "drop", "edit"])),
    min_size=1,
    max_size=70,
)


@dataclass
class Played:
    """One step as the plain list has it. `run` names the unbroken piece of an episode that it belongs to."""

    fields: dict
    run: int


def play(events):
    """Return the steps that reach the buffer. Each observation has a stack of three frames and a serial number."""
    rng, serials, clients, steps = np.random.default_rng(0), iter(range(10**6)), {}, []
    counts = dict.fromkeys(range(3), 0)

    def observation(film):
        film = np.concatenate([film[:, 1:], rng.integers(3, size=(2, 1), dtype=np.uint8)], 1)
        return {"/film": film, "/serial": np.float64(next(serials))}

    for client, event in events:
        is_first = client not in clients
        seen, run = clients.pop(client, None) or (observation(np.zeros((2, 3), np.uint8)), next(serials))
        following, counts[client] = observation(seen["/film"]), counts[client] + 1
        if event == "edit":  # As a hook may.
            seen = seen | {"/film": seen["/film"] + 7}
        if event in ("step", "edit", "drop"):
            clients[client] = following, next(serials) if event == "drop" else run
        if event not in ("lose", "drop"):
            fields = {"client": client, "count": counts[client], "first": is_first, "action": [len(steps)]}
            fields |= {"observation": seen, "next_observation": following, "reward": np.float32(rng.integers(1, 9))}
            fields |= {"terminated": event == "terminate", "truncated": event == "truncate"}
            fields |= {"action_mask": rng.random(2) < 0.5, "next_action_mask": rng.random(2) < 0.5}
            steps.append(
                Played(fields | {"state": np.float32([len(steps)]), "info": {"n": np.float32(len(steps))}}, run)
            )
    return steps


def filled(steps, capacity, at_once=1, **keys):
    keys = OffPolicyConfig(**{"name": "dqn", "n_step": 1, "prioritized": False} | keys)
    sampler = Sampler(ReplayBuffer(SPACES, capacity, STACKS), keys, np.random.default_rng(0))
    for start in range(0, len(steps), at_once):
        sampler.add(transitions([step.fields for step in steps[start : start + at_once]]))
    return sampler


def assert_rows_are_the_lists(columns, steps, held, n_step):
    """The action of each step is its place in the list."""
    for row, place in enumerate(columns.action[:, 0]):
        assert place in held
        window = [steps[later].fields for later in held if later >= place and steps[later].run == steps[place].run]
        first, *_, last = (window := window[:n_step]) * 2
        assert columns.reward[row] == sum(GAMMA**k * step["reward"] for k, step in enumerate(window))
        assert columns.discount[row] == (0 if last["terminated"] else GAMMA ** len(window))
        assert columns.info["n"][row] == place
        for path in first["observation"]:
            np.testing.assert_array_equal(columns.observation[path][row], first["observation"][path], strict=True)
            np.testing.assert_array_equal(
                columns.next_observation[path][row], last["next_observation"][path], strict=True
            )
        np.testing.assert_array_equal(columns.action_mask[row], first["action_mask"])
        np.testing.assert_array_equal(columns.next_action_mask[row], last["next_action_mask"])


@given(EVENTS, st.integers(1, 30), st.integers(1, 40), st.integers(1, 4), st.booleans())
@settings(max_examples=60)
def test_n_step_rows_are_those_of_a_plain_list(events, capacity, at_once, n_step, prioritized):
    if steps := play(events):
        sampler = filled(steps, capacity, at_once, n_step=n_step, prioritized=prioritized)
        held = range(len(steps))[-capacity:]
        assert set(sampler.rows(600, GAMMA, 1).columns.action[:, 0]) == set(held)
        assert_rows_are_the_lists(sampler.rows(30, GAMMA, 1).columns, steps, held, n_step)


@given(EVENTS, st.integers(1, 40), st.integers(1, 5), st.integers(0, 3), st.integers(1, 3))
@settings(max_examples=60)
def test_a_sequence_is_one_clients_consecutive_steps_from_their_stored_state(events, capacity, length, burn_in, n_step):
    if not (steps := play([(client, event) for client, event in events if event != "edit"])):
        return
    sampler = filled(steps, capacity, 5, sequence_steps=length, burn_in=burn_in, n_step=n_step)
    columns, sequences, _, groups = sampler.sequences(4 * length, GAMMA, 1)
    held = range(len(steps))[-capacity:]
    assert_rows_are_the_lists(columns, steps, held, n_step)
    serials = sequences.observation["/serial"]
    np.testing.assert_array_equal(serials[sequences.now], columns.observation["/serial"])
    np.testing.assert_array_equal(serials[sequences.following], columns.next_observation["/serial"])
    for group, (start,) in enumerate(sequences.state.astype(int)):
        run = [place for place in held if steps[place].run == steps[start].run]
        learned, played = columns.action[groups == group, 0].tolist(), run[run.index(start) :]
        skipped = played.index(learned[0])
        assert skipped == min(burn_in, run.index(learned[0]))
        assert (learned, len(learned) <= length) == (played[skipped : skipped + len(learned)], True)
        wanted = [steps[place].fields["observation"]["/serial"] for place in played[: skipped + len(learned)]]
        assert serials.reshape(sequences.first.shape)[: len(wanted), group].tolist() == wanted


@given(EVENTS, st.integers(1, 30), st.integers(1, 30), st.integers(1, 9), st.sets(st.integers(0, 9), max_size=1))
@settings(max_examples=60)
def test_saved_parts_give_the_same_buffer_and_a_missing_one_joins_nothing(
    events, capacity, later_capacity, size, missing
):
    steps, sampler, parts = play(events), filled([], capacity), []
    for index, start in enumerate(range(0, len(steps), size)):
        sampler.add(transitions([step.fields for step in steps[start : start + size]]))
        first = max(start, sampler.buffer.oldest)
        if index not in missing:
            parts.append((range(first, sampler.buffer.end), sampler.buffer.export(first)))
    restored = filled([], later_capacity, n_step=3)
    restored.buffer.restore(
        [SavedPart(len(places), part.copy) for places, part in parts], len(sampler.buffer), len(steps)
    )
    held = [place for places, _ in parts for place in places][-min(capacity, later_capacity) :]
    assert len(restored.buffer) == len(held)
    if held:
        broken = {}  # A step that is not held breaks its run in two.
        for place, step in enumerate(steps):
            broken[step.run] = broken.get(step.run, 0) + (place not in held)
            step.run = step.run, broken[step.run]
        assert_rows_are_the_lists(restored.rows(30, GAMMA, 1).columns, steps, held, 3)


def test_each_frame_of_a_stack_is_stored_once_however_often_the_ring_wraps():
    frames = np.random.default_rng(0).integers(256, size=(1000, 8, 8), dtype=np.uint8)
    both = Spaces(spaces.Box(0, 255, (8, 8, 4), np.uint8), spaces.Discrete(2))
    buffer, stacks = (
        ReplayBuffer(both, 100, {"": Stack(64, 4, 1)}),
        np.lib.stride_tricks.sliding_window_view(frames, 4, 0),
    )
    buffer.add(
        transitions(
            [{"count": t, "observation": {"": stacks[t]}, "next_observation": {"": stacks[t + 1]}} for t in range(990)]
        )
    )
    assert buffer.export(buffer.oldest)["frames"].shape == (104, 64)
    assert buffer._frames[""]._used == 104


def test_episodes_of_one_step_outgrow_the_pool_of_frames_and_lose_nothing():
    both, seen = Spaces(spaces.Box(0, 1e6, ()), spaces.Discrete(2)), np.arange(2000, dtype=np.float32)
    buffer = ReplayBuffer(both, 700, {})
    buffer.add(
        transitions(
            [
                {"count": 0, "terminated": True, "observation": {"": a}, "next_observation": {"": b}}
                for a, b in seen.reshape(-1, 2)
            ]
        )
    )
    np.testing.assert_array_equal(buffer.observations(np.arange(300, 1000), following=True)[""], seen[601::2])


@pytest.mark.parametrize("capacity", [1, 16, 17, 300])
def test_rows_are_drawn_in_proportion_to_their_priorities(capacity):
    rng, priorities = np.random.default_rng(0), Priorities(capacity)
    for _ in range(2):  # The second replaces the first.
        priorities[np.arange(capacity)] = wanted = rng.random(capacity) * (np.arange(capacity) % 3 == 0)
    shares = np.bincount(priorities.draw(40_000, rng), minlength=capacity) / 40_000
    np.testing.assert_allclose(shares, wanted / wanted.sum(), atol=0.01)
    assert not shares[wanted == 0].any()


@pytest.mark.parametrize("draw", ["rows", "sequences"])
def test_large_errors_are_replayed_more_and_full_correction_weighs_every_step_alike(draw):
    steps = play([(0, "step")] * 4 + [(0, "terminate"), (1, "terminate")])
    sampler = filled(steps, 10, prioritized=True, priority_exponent=1, sequence_steps=4)
    sample = getattr(sampler, draw)(400, GAMMA, 1)
    sampler.prioritize(sample, np.where(sample.columns.action[:, 0] == 5, 5, -1).astype(np.float32))
    columns = getattr(sampler, draw)(40_000, GAMMA, 1).columns
    counts, weights = (np.bincount(columns.action[:, 0], each) for each in (None, columns.weight))
    assert counts[5] / counts[4] == pytest.approx(5, rel=0.1)
    np.testing.assert_allclose(weights / weights.mean(), 1, atol=0.08)
