"""`master:` in the config, and outside simulators."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import PlainClient, checkpoint, free_port, lines, wait_for
from toys import toy

from simmaster import ConfigError, RunError, TrainingMaster, train
from simmaster.learn.handle import LearnerHandle
from simmaster.learn.learner import Learner
from simmaster.spaces.leaves import ROOT

SMALL = {"env": {"id": toy("Offsets"), "count": 8}, "algorithm.segment_steps": 16, "run": {"steps": 500, "dir": "out"}}
CONTRARY = """
import simmaster
class Contrary(simmaster.TrainingMaster):
    def __init__(self, *args, scale):
        super().__init__(*args)
        self.scale = scale
    def _shape_rewards(self, batch):
        return self.scale * batch.reward
    def _on_episode(self, record):
        record["scale"] = __import__("numpy").float32(self.scale)
        record["NaN"] = [float("nan"), -float("inf")]
"""


@pytest.mark.slow
def test_shaped_rewards_are_learned_from_while_the_log_keeps_the_real_ones():
    Path("mine.py").write_text(CONTRARY)
    master = {"class": "mine.py:Contrary", "kwargs": {"scale": -2}}
    assert train(SMALL, {"master": master, "run.steps": 3000, "algorithm.lr": 5e-3})["return_mean"] < 0.1
    assert {(line["return"], line["scale"]) for line in lines("out", "episodes")} == {(0, -2), (1, -2)}
    assert lines("out", "episodes")[0]["NaN"] == [None, None]
    assert train("out/config.yaml", {"run.steps": 100})["status"] == "finished"


def test_segments_can_be_edited_and_dropped(monkeypatch):
    learned, learners, seen, update = [], [], [], Learner.update

    def noting(learner, segments, *rest):
        learners.append(learner)
        learned.append(segments)
        return update(learner, segments, *rest)

    monkeypatch.setattr(Learner, "update", noting)

    class Sifting(TrainingMaster):
        def _on_segment(self, segment):
            seen.append(len(segment.reward))
            segment.reward[:] = 3
            segment.reward += 4
            segment.action[ROOT] = np.zeros_like(segment.action[ROOT])
            return segment.observation[ROOT][0] == 10

    steps = train(SMALL, {"master.class": Sifting})["steps"]
    assert sum(seen) == steps > sum(batch.rows for batch in learned) > 0
    assert learners[0].position > sum(batch.rows for batch in learned), "schedules count the dropped steps too"
    assert all((b.observation[ROOT][0] == 10).all() and (b.reward[b.valid] == 7).all() for b in learned)
    assert not any(b.action[ROOT][b.valid].any() for b in learned)


def test_a_hook_can_end_the_run():
    master = type("Stopping", (TrainingMaster,), {"_on_episode": lambda self, record: self.stop()})
    assert train(SMALL, {"master.class": master, "run.steps": 1e9})["stop_reason"] == "stopped"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"_on_state": lambda *_: None}, "overrides _on_state, which a TrainingMaster never calls"),
        ({"_on_episode_over": lambda *_: None}, "overrides _on_episode_over"),
        ({"__init__": lambda self, *args: None}, "must call super"),
        ({"__init__": lambda self: None}, "must pass"),
    ],
)
def test_a_subclass_that_could_not_work_is_refused(members, message):
    with pytest.raises(ConfigError, match=message):
        train(SMALL, {"master.class": type("Mine", (TrainingMaster,), members)})
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"_on_episode": lambda *_: 1 / 0}, "(?s)the master failed.*test_subclass.py.*ZeroDivisionError"),
        ({"_on_segment": lambda _, s: s.info.update(cost=s.reward)}, r"segment\.info was .* keys \['cost'\]"),
        ({"_shape_rewards": lambda _, b: np.where(b.acted, np.nan, 0)}, r"Mine\._shape_rewards gave .* finite numbers"),
    ],
)
def test_a_failing_hook_is_named_and_leaves_a_checkpoint(members, message):
    with pytest.raises(RunError, match=message):
        train(SMALL, {"master.class": type("Mine", (TrainingMaster,), members)})
    assert checkpoint("out")[0]


def test_a_run_whose_hook_drops_every_segment_says_that_it_learned_nothing(caplog):
    dropping = type("Mine", (TrainingMaster,), {"_on_segment": lambda self, segment: False})
    assert train(SMALL, {"master.class": dropping, "simulators.processes": 0})["updates"] == 0
    assert "made no update" in caplog.text


def test_setting_a_column_that_a_segment_lacks_is_an_error():
    slipping = type("Mine", (TrainingMaster,), {"_on_segment": lambda self, segment: setattr(segment, "rewards", 0)})
    with pytest.raises(RunError, match=r"segment\.rewards"):
        train(SMALL, {"master.class": slipping, "simulators.processes": 0})


def test_a_learner_that_cannot_start_fails_the_run(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(LearnerHandle, "start", refuse)
    with pytest.raises(RunError, match="can't start new thread"):
        train(SMALL, {"simulators.processes": 0})


def outside(port, **settings):
    spaces = {"observation_space": {"type": "box", "shape": [2]}, "action_space": {"type": "discrete", "n": 3}}
    simulators = {"launcher": "none", "listen": f"tcp://localhost:{port}", "timeout_seconds": 2}
    config = {
        "env": spaces,
        "simulators": simulators,
        "algorithm.batch_size": 32,
        "run": {"dir": "out", "seconds": 100},
    }
    return train(config, settings)


def addresses(port):
    return f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.1:{port + 1}"


def test_outside_simulators_are_checked_masked_and_may_vanish(context):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(outside, port := free_port(), **{"run.steps": 100})
        client = PlainClient(context, addresses(port))
        for state, extras, cause in [
            ([0, 0, 0], {}, "shape (3,)"),
            ([0, float("nan")], {}, "not finite"),
            ("text", {}, "not numbers"),
            ([0, 0], {"action_mask": [0, 0, 0]}, "action_mask is empty"),
            ([0, 0], {"action_mask": [1, 1]}, "does not fit the action space"),
        ]:
            assert cause in client.ask("request", state, None, False, extras)["error"]
        PlainClient(context, addresses(port), b"vanishing").ask([0, 0], 0, False)
        for episode in range(100):
            assert client.ask("request", [0, 1], 0, False, {"action_mask": [0, 0, 1]}) == 2
            client.send("request", None, 5, True)
            if episode == 98:
                wait_for(lambda: lines("out", "metrics"))
        result = run.result(100)
    assert (result["stop_reason"], result["steps"], result["return_mean"]) == ("steps", 100, 5)
    assert {line["client"] for line in lines("out", "episodes")} == {"plain"}


def test_continuous_actions_come_back_in_the_form_that_states_went(context):
    settings = {"env.action_space": {"type": "box", "low": 2, "high": 3, "shape": [2]}, "run.steps": 2}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(outside, port := free_port(), **settings)
        client = PlainClient(context, addresses(port))
        as_list, as_array = client.ask([0, 0], 0, False), client.ask(np.zeros(2), 1, True)
        client.send([0, 0], 1, True)
        assert run.result(100)["episodes"] == 2
    assert (type(as_list), as_array.dtype) == (list, np.float32)
    assert all(2 <= value <= 3 for value in [*as_list, *as_array])


def test_local_and_outside_simulators_train_together(context):
    settings = {"simulators.listen": f"tcp://127.0.0.1:{(port := free_port())}", "run.steps": 1e9}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(train, SMALL, {**settings, "run.stop_at_return": 50, "run.seconds": 100})
        client = PlainClient(context, addresses(port))
        assert client.ask("request", 10, None, False) in (-1, 0, 1)
        wait_for(lambda: lines("out", "episodes"))
        client.send("request", 10, 1e6, True)
        assert run.result(100)["stop_reason"] == "stop_at_return"
    assert {line["client"].partition("-")[0] for line in lines("out", "episodes")} == {"local", "plain"}


def test_a_port_in_use_and_a_bad_space_are_named():
    with socket.create_server(("127.0.0.1", port := free_port())), pytest.raises(ConfigError, match="already in use"):
        outside(port)
    with pytest.raises(ConfigError, match=r"env\.action_space: .*Did you mean 'discrete'"):
        outside(port, **{"env.action_space.type": "discreet"})
