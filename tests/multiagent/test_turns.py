"""What each agent's steps are, as they reach the learner and the logs."""

import gc
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from games import Duel, Pair, Shifts, Strangers, game
from hypothesis import given, settings
from hypothesis import strategies as st
from support import checkpoint, lines, run_toy, wait_for

from simmaster import RunError, SimulatorMaster, TrainingMaster, launch_simulators

EACH = {"policies.a.agents": "A", "policies.b.agents": "B"}


@pytest.fixture
def learned_by(monkeypatch):
    """The batches that reach each policy's learner, by the policy's name."""
    from simmaster.training.on_policy import OnPolicy

    batches, build = defaultdict(list), OnPolicy.build_learner

    def recording(method, spec, *rest):
        handle = build(method, spec, *rest)
        update = handle.learner.update
        handle.learner.update = lambda batch, *others: batches[spec.name].append(batch) or update(batch, *others)
        return handle

    monkeypatch.setattr(OnPolicy, "build_learner", recording)
    return batches


def rows_of(batches, policy):
    """(time, reward, first, terminated, truncated) for each row."""
    rows = []
    for batch in batches[policy]:
        columns = batch.observation[""][..., 0], batch.reward, batch.first, batch.terminated, batch.truncated
        rows += zip(*(column.T[batch.valid.T].tolist() for column in columns), strict=True)
    return rows


@pytest.mark.parametrize("processes", [0, 1])
def test_agents_that_join_and_leave_have_returns_and_segments_of_their_own(learned_by, processes):
    keys = {**EACH, "algorithm.segment_steps": 4, "env.count": 1, "simulators.processes": processes}
    episodes = lines(run_toy(game("Shifts"), 100, keys)["run_dir"], "episodes")
    found = [(line["agent"], line["policy"], line["return"], line["length"]) for line in episodes]
    assert found == [("A", "a", 4, 4), ("B", "b", 6, 6)] * 10
    assert rows_of(learned_by, "a") == [(t, 1, t == 0, t == 3, False) for t in range(4)] * 10
    assert rows_of(learned_by, "b") == [(t, 1, t == 2, t == 7, False) for t in range(2, 8)] * 10


def test_agents_with_equal_spaces_share_a_policy_and_never_a_trajectory(learned_by):
    result = run_toy(Shifts, 800, {"algorithm.segment_steps": 4}, time_limit=True)
    assert {(line["agent"], line["return"]) for line in lines(result["run_dir"], "episodes")} == {("A", 4), ("B", 6)}
    [(policy, learned)] = learned_by.items()
    assert policy == "default"
    for batch in learned:
        time, follows = batch.observation[""][..., 0], batch.valid[1:] & ~batch.truncated[:-1]
        assert (np.diff(time, axis=0)[follows] == 1).all()
        assert not batch.terminated.any()
    assert any(batch.next_value[batch.truncated & batch.valid].any() for batch in learned)  # A time limit bootstraps.


@pytest.mark.parametrize("max_lag", [0, 1])
def test_the_losers_last_move_gets_its_reward_once(learned_by, max_lag):
    result = run_toy(Duel, 400, {**EACH, "algorithm.max_lag": max_lag, "env.count": 3, "algorithm.segment_steps": 5})
    assert set(rows_of(learned_by, "a")) == {(0, -1, True, True, False)}
    assert set(rows_of(learned_by, "b")) == {(1, 1, True, True, False)}
    games = sum(line["agent"] == "A" for line in lines(result["run_dir"], "episodes"))
    assert len(rows_of(learned_by, "a")) == len(rows_of(learned_by, "b")) == games >= 200


@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_rewards_in_others_turns_go_to_the_last_move_even_across_a_barrier(learned_by, recurrent):
    keys = {**EACH, "algorithm.max_lag": 0, "env.count": 1, "algorithm.segment_steps": 4}
    keys |= {"policy.recurrent": recurrent, "policies.b.algorithm.batch_size": 5}
    run_toy(Duel, 120, keys, rounds=3, toll=0.25)
    one_game = [(0, -0.5, True, False, False), (2, -0.5, False, False, False), (4, -1.25, False, True, False)]
    assert rows_of(learned_by, "a") == one_game * 20
    assert [reward for _, reward, *_ in rows_of(learned_by, "b")] == [0, 0, 1] * 20


@pytest.mark.slow
def test_a_hundred_thousand_agents_names_keep_memory_flat():
    objects, clients = [], set()

    class Weighing(TrainingMaster):
        episodes = 0

        def _on_episode(self, record):
            self.episodes += 1
            if self.episodes % 5000 == 0:
                gc.collect()
                objects.append(sys.getallocatedblocks())
                clients.update(self._wire.table.places)

    keys = {"master.class": Weighing, "algorithm.epochs": 1, "algorithm.minibatch_size": 2560}
    episodes = lines(run_toy(Strangers, 100_000, keys)["run_dir"], "episodes")
    assert len({line["client"] for line in episodes}) == len(episodes) >= 100_000
    assert len(clients) == 8 * 20
    assert min(objects[-5:]) - max(objects[1:6]) < 20_000  # One object kept for each name would make 50,000.


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan", "is not finite"), ("shape", r"has shape \(3,\)"), ("reward", "the reward is not finite")],
)
def test_a_bad_value_is_named_with_its_agent(fault, message):
    with pytest.raises(RunError, match=f"(?s)environment 0.*for the agent 'B', .*{message}"):
        run_toy(game("Spoilt"), 1000, {"env.count": 1}, fault=fault)


@pytest.mark.faults
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_crashed_simulators_agents_are_replaced(learned, deterministic):
    keys = {"simulators.processes": 1, "run.deterministic": deterministic}
    result = run_toy(game("Pair"), 2000, keys, crash_file="crashed")
    assert (result["status"], result["restarts"]) == ("finished", 1)
    assert {line["length"] for line in lines(result["run_dir"], "episodes")} == {4}
    for batch in learned:
        time = batch.observation[""][..., 0].astype(int)
        assert ((time[1:] == (time[:-1] + 1) % 4) | ~batch.valid[1:]).all()
    assert all(checkpoint(result["run_dir"])[0][f"{name}/updates"] > 4 for name in ("small", "large"))


def test_any_master_serves_each_agent_as_a_client(pipes):
    returns = []

    class Scoring(SimulatorMaster):
        def _on_state(self, state, ident):
            self.reply(ident, {1: 0, 2: 1}[len(state)])

        def _on_batch(self, batch):
            returns.extend((episode.policy, episode.agent, episode.score) for episode in batch.episodes)
            super()._on_batch(batch)

    with Scoring(*pipes), launch_simulators(Pair, 2, *pipes, processes=1) as spaces:
        wait_for(lambda: len(returns) > 20)
    assert {name: pair.action.n for name, pair in spaces.items()} == {"small": 2, "large": 3}
    assert set(returns) == {("small", "small_0", 4), ("large", "large_0", 0)}


lag = st.fixed_dictionaries({"max_lag": st.integers(0, 2), "batch_size": st.integers(1, 40)})


@pytest.mark.slow
@settings(max_examples=15)
@given(st.sampled_from([Shifts, partial(Duel, rounds=3)]), lag, lag | st.none(), st.booleans(), st.integers(1, 120))
def test_any_two_paces_end_on_budget_having_learned_each_step_once(env, first, second, exact, budget):
    other = {"policies.b.train": False} if second is None else {"policies.b.algorithm": second}
    keys = {**EACH, "policies.a.algorithm": first, **other, "run.deterministic": exact, "env.count": 3}
    result = run_toy(env, budget, keys | {"algorithm.segment_steps": 3, "algorithm.epochs": 1, "run.seconds": 60})
    assert (result["stop_reason"], budget <= result["steps"] < budget + 12) == ("steps", True)
    tensors = checkpoint(result["run_dir"])[0]
    for name, own in result["policies"].items():  # A step whose next observation has not come is not complete.
        assert not own["train"] or own["steps"] - 3 <= tensors[f"{name}/steps"] <= own["steps"]


@pytest.mark.parametrize("others_last_step", [0, 3])
def test_an_agent_that_has_seen_nothing_yet_keeps_its_rewards_and_its_game(others_last_step):
    class Blindfold(Shifts):
        def reset(self, seed=None, options=None):
            observations, infos = super().reset(seed)
            return {"A": observations["A"]}, infos

        def step(self, actions):
            observations, *rest = super().step(dict.fromkeys(self.agents, 0))
            return {agent: seen for agent, seen in observations.items() if agent == "A" or self.t >= 2}, *rest

    result = run_toy(Blindfold, 100, {}, shifts={"A": (0, others_last_step), "B": (0, 3)})
    episodes = lines(result["run_dir"], "episodes")
    assert {(line["return"], line["length"]) for line in episodes if line["agent"] == "B"} == {(4, 2)}
