import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from simmaster.segments import ActionColumns, OutcomeColumns
from simmaster.spaces.leaves import ROOT
from simmaster.training.rollout_buffer import RolloutBuffer


def act(buffer, clients, stamps, mask=None):
    """Every column of a step is a function of its stamp."""
    clients, stamps = np.array(clients), np.float32(stamps)
    columns = ActionColumns(
        observation={ROOT: np.stack([clients, stamps], 1).astype(np.int16)},
        first=stamps % 2 == 0,
        action_mask=mask,
        action={ROOT: stamps + 1},
        log_prob=-stamps,
        value=stamps,
        version=np.full(len(clients), 7),
    )
    buffer.record_actions(clients, columns, stamps[:, None])


def finish(buffer, clients, stamps, endings):
    columns = OutcomeColumns(
        reward=np.float32(stamps) + 2,
        terminated=np.array([ending in ("death", "both") for ending in endings]),
        truncated=np.array([ending in ("limit", "both") for ending in endings]),
        info={},
        next_value=-np.float32(stamps),
    )
    buffer.record_outcomes(np.array(clients), columns)


events = st.tuples(
    st.sampled_from(["step"] * 6 + ["leave", "take"]),
    st.dictionaries(st.integers(0, 5), st.sampled_from([None] * 4 + ["death", "limit", "both"]), min_size=1),
)


@settings(max_examples=200)
@given(st.integers(1, 5), st.lists(events, min_size=20, max_size=80))
def test_every_complete_step_comes_out_once_in_order_whoever_acts_or_leaves(length, script):
    buffer, taken = RolloutBuffer(length, 1), []
    expected = {}  # stamp: (client, the stamp before it in this client's life, its next value)
    open_step, previous, clock = {}, {}, 0  # client: (stamp, whether its outcome is in)

    def complete(client, next_value):
        stamp, _ = open_step.pop(client)
        expected[stamp] = (client, previous.get(client), next_value)
        previous[client] = stamp

    for event, chosen in script:
        if event == "take" and buffer.closed_rows:
            taken.append(buffer.take(min(len(chosen), buffer.closed_rows)))
        elif event == "leave":
            buffer.close(np.array(list(chosen)))
            for client in chosen:
                open_step.pop(client, None)
                previous.pop(client, None)
        elif event == "step":
            if owed := [c for c in chosen if c in open_step and not open_step[c][1]]:
                finish(buffer, owed, [open_step[c][0] for c in owed], [chosen[c] for c in owed])
                for client in owed:
                    open_step[client] = (open_step[client][0], True)
                    if chosen[client]:
                        complete(client, -open_step[client][0] if chosen[client] == "limit" else 0)
            if asking := [c for c in chosen if c not in owed]:
                stamps = range(clock + 1, (clock := clock + len(asking)) + 1)
                act(buffer, asking, stamps)
                for client, stamp in zip(asking, stamps, strict=True):
                    if client in open_step:
                        complete(client, stamp)
                    open_step[client] = (stamp, False)
    buffer.close_all()
    if buffer.closed_rows:
        taken.append(buffer.take(buffer.closed_rows))

    seen = []
    for s in taken:
        assert s.observation[ROOT].dtype == np.int16
        assert s.valid.shape[0] == length
        assert (s.state[:, 0] == s.value[0]).all()
        for t, segment in np.argwhere(s.valid):
            stamp = s.value[t, segment]
            client, before, next_value = expected[stamp]
            assert s.observation[ROOT][t, segment].tolist() == [client, stamp]
            row = [column[t, segment] for column in (s.action[ROOT], s.reward, s.log_prob, s.next_value, s.first)]
            assert row == [stamp + 1, stamp + 2, -stamp, next_value, stamp % 2 == 0]
            assert t == 0 or (s.valid[t - 1, segment] and s.value[t - 1, segment] == before)
            seen.append(stamp)
    assert sorted(seen) == sorted(expected)


def test_the_pool_stays_its_size_while_clients_come_and_go():
    buffer = RolloutBuffer(4, 8)
    for episode in range(2000):
        act(buffer, [0, 1], [episode, episode])
        finish(buffer, [0], [episode], ["death"])
        buffer.close(np.array([0, 1]))
        if buffer.closed_rows >= 4:
            assert buffer.take(4).rows == 4
    assert buffer.capacity == 8


def test_rows_without_a_mask_allow_every_action():
    buffer = RolloutBuffer(3, 1)
    for mask in (None, np.array([[True, False]]), None):
        act(buffer, [0], [1], mask)
        finish(buffer, [0], [1], ["death"])
    assert buffer.take(3).action_mask[:, 0].tolist() == [[True, True], [True, False], [True, True]]
