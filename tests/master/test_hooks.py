"""The order of the per-client hooks, for every wire form and every kind of player."""

import queue
import re
from contextlib import contextmanager

import numpy as np
import pytest
from support import PlainClient, wait_for
from toys import Toy

from simmaster import SimulatorMaster, SimulatorProcess, TransitionExperience, dumps, launch_simulators


class Counting(Toy):
    """States 0, 1, 2. Its nth step ever pays 10n plus the action. The second episode ends at a time limit."""

    length = 2

    def pay(self, action):
        self.time_limit = self.total > 2
        return 10.0 * self.total + action


class OldGym:
    def __init__(self):
        self.env = Counting()

    def reset(self):
        return self.env.reset()[0]

    def step(self, action):
        state, reward, terminated, truncated, _ = self.env.step(action)
        return state, reward, terminated or truncated, {"TimeLimit.truncated": truncated, "any": object()}


class SelfRestarting:
    def __init__(self):
        self.env = OldGym()
        self.state = self.env.reset()

    def current_state(self):
        return self.state

    def action(self, action):
        self.state, reward, is_over, _ = self.env.step(action)
        if is_over:
            self.state = self.env.reset()
        return reward, is_over


class Playing(SimulatorProcess):
    def _build_player(self):
        return self.player()


@contextmanager
def playing(form, context, pipes):
    if form == "batched":
        with launch_simulators(Counting, 1, *pipes):
            yield
    elif form == "tensorpack":
        client, player, reward, is_over = PlainClient(context, pipes), SelfRestarting(), 0, False
        for _ in range(5):
            reward, is_over = player.action(client.ask(player.current_state(), reward, is_over))
        yield
    elif form == "request":
        client, env = PlainClient(context, pipes), Counting()
        for first_reward in (None, 0.0, 0.0):
            state, reward, terminated, truncated = env.reset()[0].tolist(), first_reward, False, False
            while not (terminated or truncated):
                state, reward, terminated, truncated, _ = env.step(client.ask("request", state, reward, False))
            client.send("request", state, reward, True, {"truncated": truncated, "unknown": 1})
        yield
    else:
        process = Playing(0, *pipes)
        process.player = form
        process.start()
        try:
            yield
        finally:
            process.terminate()


def number(state):
    return None if state is None else int(np.ravel(state)[0])


class Hooks(SimulatorMaster):
    def __init__(self, *pipes):
        super().__init__(*pipes)
        self.calls = []

    def rewards(self, ident):
        return [step.reward for step in self.clients[ident].memory[-4:]]

    def _on_state(self, state, ident):
        self.calls.append(("state", number(state), self.rewards(ident)))
        self.clients[ident].memory.append(TransitionExperience(state, 1, None))
        self.reply(ident, 1)

    def _on_datapoint(self, ident):
        self.calls.append(("datapoint", self.rewards(ident)))

    def _on_episode_over(self, ident):
        client = self.clients[ident]
        self.calls.append(("over", self.rewards(ident), client.truncated, number(client.final_state)))


class ThroughBatches(Hooks):
    def _on_batch(self, batch):
        super()._on_batch(batch)


FORMS = ["batched", "request", "tensorpack", Counting, OldGym, SelfRestarting]


@pytest.mark.parametrize("kind", [Hooks, ThroughBatches])
@pytest.mark.parametrize("form", FORMS)
def test_two_episodes_call_the_hooks_in_order(context, pipes, form, kind):
    with kind(*pipes) as master, playing(form, context, pipes):
        wait_for(lambda: len(master.calls) >= 9)
    knows_endings = form not in ("tensorpack", SelfRestarting)
    final = 2 if knows_endings else None
    assert master.calls[:9] == [
        ("state", 0, []),
        ("datapoint", [11]),
        ("state", 1, [11]),
        ("over", [11, 21], False, final),
        ("state", 0, [11, 21]),  # The memory was not cleared, and a first state leaves its rewards alone.
        ("datapoint", [11, 21, 31]),
        ("state", 1, [11, 21, 31]),
        ("over", [11, 21, 31, 41], knows_endings, final),
        ("state", 0, [11, 21, 31, 41]),
    ]
    assert master.dropped_messages == 0


@pytest.mark.parametrize("form", ["batched", "request", "tensorpack"])
def test_process_msg_gets_tensorpacks_view_of_every_form(context, pipes, form):
    calls = []

    class Later(SimulatorMaster):
        class ClientState:
            pass

        def _process_msg(self, client, state, reward, is_over):
            calls.append((number(state), reward, is_over))
            assert client.memory == []
            self.send_queue.put([client.ident, dumps(1)])

    with Later(*pipes), playing(form, context, pipes):
        wait_for(lambda: len(calls) >= 5)
    assert calls[:5] == [(0, 0, False), (1, 11, False), (0, 21, True), (1, 31, False), (0, 41, True)]


@pytest.mark.parametrize("form", ["batched", "request", "tensorpack"])
def test_on_batch_gets_the_same_steps_and_episodes_from_every_form(context, pipes, form):
    steps, episodes = [], []

    class Batches(SimulatorMaster):
        def _on_batch(self, batch):
            steps.extend(zip(batch.reward[batch.acted], batch.ended[batch.acted], strict=True))
            episodes.extend(episode[1:4] for episode in batch.episodes)
            self.reply_batch(batch, np.ones(len(batch.states), int))

    with Batches(*pipes), playing(form, context, pipes):
        wait_for(lambda: len(episodes) >= 2)
    assert steps[:4] == [(11, False), (21, True), (31, False), (41, True)]
    assert episodes[:2] == [(32, 2, {}), (72, 2, {})]


def test_replies_from_another_thread_serve_a_whole_group(pipes):
    asked = queue.Queue()

    class Deferring(SimulatorMaster):
        def _on_state(self, state, ident):
            asked.put((number(state), ident))

    with Deferring(*pipes) as master, launch_simulators(Counting, 4, *pipes, processes=1) as spaces:
        for expected in (0, 1, 0):
            requests = [asked.get(timeout=60) for _ in range(4)]
            assert [state for state, _ in requests] == [expected] * 4
            for _, ident in reversed(requests):
                master.reply(ident, np.int64(1))
    assert spaces.action == Counting.action_space


def test_one_overlooked_client_is_named_while_other_groups_play_on(pipes, caplog):
    class Overlooking(SimulatorMaster):
        unanswered_seconds = 0.5

        def _on_state(self, state, ident):
            if not ident.endswith(b"/3"):
                self.reply(ident, 0)

    with Overlooking(*pipes), launch_simulators(Counting, 4, *pipes, processes=1):
        wait_for(lambda: re.search(r"no reply for 0.5 s to \['local[^']*/3'\]", caplog.text))


def test_an_action_outside_the_space_stops_the_master_and_names_the_client(pipes):
    master = type("Wrong", (SimulatorMaster,), {"_on_state": lambda self, _, ident: self.reply(ident, 2)})(*pipes)
    master.start()
    with launch_simulators(Counting, 1, *pipes), pytest.raises(ValueError, match=r"reply to 'local.*/0'.*outside"):
        master.join(60)
