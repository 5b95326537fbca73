"""A deterministic run that is stopped, or that loses a simulator, ends as one that was left alone."""

import json
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from hosts import started
from replayed import SMALL
from support import alive, checkpoint, command, lines, summary, wait_for
from wandering import Mortal, wandering

from simmaster import RunError, TrainingMaster, train
from simmaster.config.schema import AtariConfig
from simmaster.envs.atari.environments import atari_games
from simmaster.envs.lookup import look_up
from simmaster.state_codec import pack, unpack
from simmaster.tools.check import check

BASE = {"env.id": wandering("Walk"), "env.count": 6, "run.deterministic": True, "simulators.processes": 0}
BASE |= {"run.steps": 900, "run.keep_every_steps": 1, "run.return_window": 10}
PPO = {"algorithm.segment_steps": 8, "algorithm.epochs": 2, "algorithm.minibatch_size": 16, "algorithm.lr": 5e-3}
REPLAYED = {"algorithm.learning_starts": 100, "algorithm.updates_per_step": 0.3, "algorithm.replay_size": 400}
SELF_PLAY = {"policies.all": {"agents": "*", "self_play": {"every_steps": 100, "pool": 2}}}
CASES = {
    "ppo": PPO,
    "recurrent, with no lag and lost lives": PPO
    | {"policy.recurrent": "gru", "algorithm.max_lag": 0, "env.atari.life_loss": True, "env.count": 7},
    "self-play in turns": PPO | SELF_PLAY | {"env.id": wandering("Bout"), "simulators.groups": 3},
    "sac": SMALL["sac"] | REPLAYED | {"algorithm.name": "sac", "env.kwargs.continuous": True, "algorithm.n_step": 3},
    "prioritised dqn": SMALL["dqn"] | REPLAYED | {"algorithm.name": "dqn", "algorithm.prioritized": True},
}
SLOW_CASES = {
    "impala with more lag": PPO | {"algorithm.name": "impala", "algorithm.max_lag": 2, "algorithm.batch_size": 40},
    "a crowd": PPO | SELF_PLAY | {"env.id": wandering("Crowd"), "algorithm.max_lag": 0, "policy.recurrent": "lstm"},
    "two policies": PPO | {"env.id": wandering("Crowd"), "policies": {"a": {"agents": "A"}, "b": {"agents": "[BC]"}}},
    "vectors": PPO | {"env.id": wandering("walks"), "simulators.groups": 2},
    "vectors with a complete state": PPO | {"env.id": wandering("Walks"), "simulators.groups": 2, "run.steps": 1500},
    "wrappers": PPO
    | {"env.wrappers": ["gymnasium.wrappers:NormalizeReward", "gymnasium.wrappers:NormalizeObservation"]},
    "plain torch": PPO | {"run.compile": False, "algorithm.optimizer": "rmsprop", "algorithm.kl_target": 0.01},
    "a target": PPO | {"env.id": "CartPole-v1", "run.stop_at_return": 40, "run.steps": 20_000},
    "hindsight": SMALL["sac"] | REPLAYED | {"algorithm.name": "sac", "env.id": "simmaster/Reach-v0"},
    "recurrent dqn": SMALL["dqn"] | REPLAYED | {"algorithm.name": "dqn", "policy.recurrent": "gru"},
    "breakout": PPO | {"env.id": "ALE/Breakout-v5", "env.count": 3, "run.steps": 1200, "algorithm.segment_steps": 32},
    "wrapped breakout": PPO
    | {
        "env.id": "ALE/Breakout-v5",
        "env.count": 2,
        "env.wrappers": ["gymnasium.wrappers:RecordEpisodeStatistics"],
        "run.steps": 700,
    },
}


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr("simmaster.runtime.loop.TICK_SECONDS", 0.001)
    monkeypatch.setattr("simmaster.rundir.checkpoints.LATEST_KEPT", 1000)  # Their replay buffers' files then stay.
    monkeypatch.setattr("simmaster.runtime.checkpointer.ReplayFiles.delete_unneeded", lambda self: None)


def outcome(folder):
    """All that an exact run must share with an unbroken one."""
    found, metrics = summary(folder), [(line["steps"], line["updates"]) for line in lines(folder, "metrics")]
    assert (metrics == sorted({*metrics}), metrics[-1]) == (True, (found["steps"], found["updates"]))
    episodes = [
        line | {"client": None, "info": line.get("info", {}) | {"episode.t": 0}} for line in lines(folder, "episodes")
    ]
    return [found[key] for key in ("exact", "weights_sha256", "steps", "return_mean")], episodes


def as_if_killed_after(kept, folder):
    """A copy of a run as it would be had it been killed some time after this checkpoint."""
    shutil.copytree(kept.parents[1], folder, ignore=shutil.ignore_patterns("step-*", "kept-*", "summary.json"))
    shutil.copy(kept, Path(folder, "checkpoints"))
    return {"run.dir": folder}


def kept_in(folder):
    return sorted(Path(folder, "checkpoints").glob("kept-*"))


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_CASES)])
def test_a_run_goes_on_exactly_from_any_checkpoint(case):
    config = BASE | (CASES | SLOW_CASES)[case]
    assert train(config, {"run.dir": "whole"})["exact"]
    kept = kept_in("whole")
    assert len(kept) > 3
    chosen = [kept[len(kept) // 2], kept[-1]] if case in CASES else kept[:: max(1, len(kept) // 6)]
    for index, each in enumerate(chosen):
        processes = 2 if case in SLOW_CASES and index == 3 else 0
        train(
            config,
            as_if_killed_after(each, folder := f"from-{index}")
            | {"run.keep_every_steps": None, "simulators.processes": processes},
        )
        assert outcome(folder) == outcome("whole"), each.name


def test_an_interruption_or_a_failed_callback_loses_nothing_and_a_failed_hook_goes_back():
    class Fragile(TrainingMaster):
        def _on_episode(self, record):
            if record["steps"] > 600 and endings == [ZeroDivisionError]:
                raise endings.pop()

    def fail(run, metrics):
        if len(endings) > 1 and metrics["steps"] > 100:
            raise endings.pop()

    config = BASE | PPO | {"master.class": Fragile, "run.keep_every_steps": None}
    endings = []
    train(config, {"run.dir": "whole"})
    endings = [ZeroDivisionError, ValueError, KeyboardInterrupt]
    for error in (KeyboardInterrupt, ValueError, RunError):
        with pytest.raises(error):
            train(config, {"run.dir": "broken"}, [fail])
        assert (checkpoint("broken")[1]["steps"] == summary("broken")["steps"]) == bool(endings)
    train(config, {"run.dir": "broken"})
    assert outcome("broken") == outcome("whole")


@pytest.mark.parametrize(
    ("case", "fault"),
    [("ppo", "kill"), *(pytest.param(name, "raise", marks=pytest.mark.slow) for name in [*CASES][1::3])],
)
def test_a_simulator_that_dies_is_rebuilt_as_it_was(case, fault):
    config = BASE | CASES[case] | {"run.keep_every_steps": None}
    train(config, {"run.dir": "whole"})
    mortal = {"env.wrappers": [{"id": Mortal, "kwargs": {"fault": fault, "at": [30, 57]}}], "simulators.processes": 2}
    assert train(config, mortal | {"run.dir": "broken"})["restarts"] == 2
    assert outcome("broken") == outcome("whole")


@pytest.mark.parametrize(
    ("fault", "restarts"),
    [("raise", 1), pytest.param("exit", 2, marks=pytest.mark.slow), pytest.param("kill", 3, marks=pytest.mark.slow)],
)
def test_a_failure_that_the_replay_meets_again_costs_only_its_episodes(fault, restarts):
    mortal = {"env.wrappers": [{"id": Mortal, "kwargs": {"fault": fault}}], "simulators.processes": 1}
    result = train(BASE | PPO | mortal | {"run.keep_every_steps": None})
    assert (result["status"], result["restarts"], result["exact"]) == ("finished", restarts, False)
    assert ("the gearbox jammed" if fault == "raise" else "local-0 failed again") in result["why_inexact"]


@pytest.mark.parametrize(
    ("settings", "changes", "cause"),
    [
        ({"env.id": wandering("Unseeded")}, {}, "environment 1 gave another observation"),
        ({"env.id": wandering("Forgetful")}, {}, "gave another observation or return"),
        ({"env.kwargs.chance": 0}, {}, "environment 0 would have to replay over 60 actions"),
        ({}, {"algorithm.lr": 0.1}, "this resume changes algorithm.lr from 0.005 to 0.1"),
    ],
)
def test_a_run_that_cannot_go_on_exactly_says_why_and_takes_fresh_episodes(
    monkeypatch, caplog, settings, changes, cause
):
    monkeypatch.setattr("simmaster.training.tapes.MOST_STEPS", 60 if "chance" in str(settings) else 1000)
    train(config := BASE | PPO | settings, {"run.dir": "whole"})
    kept = next(each for each in kept_in("whole") if checkpoint("whole", each.name)[1]["steps"] > 450)
    result = train(config, as_if_killed_after(kept, "again") | changes)
    assert (result["status"], result["exact"], cause in result["why_inexact"]) == ("finished", False, True)
    assert f"no longer exact: {result['why_inexact']}" in caplog.text
    assert train(config, {"run.dir": "again", "run.steps": 1000} | changes)["why_inexact"] == result["why_inexact"]


def test_a_complete_state_spares_the_replay_and_lifts_its_limit(monkeypatch):
    monkeypatch.setattr("simmaster.training.tapes.MOST_STEPS", 70)
    limit = {"id": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 400}}
    config = BASE | PPO | {"env.id": wandering("Endless"), "env.count": 2, "env.wrappers": [limit]}
    train(config, {"run.dir": "whole"})
    kept = next(each for each in kept_in("whole") if (steps := checkpoint("whole", each.name)[1]["steps"]) > 400)
    Path("steps-taken").unlink()
    train(config, as_if_killed_after(kept, "again"))
    assert outcome("again") == outcome("whole")
    assert len(Path("steps-taken").read_text()) <= 900 - steps + 2 * 66


@pytest.mark.slow
def test_a_first_seed_that_crashes_the_simulator_is_given_up():
    result = train(BASE | PPO | {"env.id": wandering("Cursed"), "simulators.processes": 1})
    assert (result["status"], result["exact"]) == ("finished", False)


def test_changed_code_ends_the_promise():
    Path("hook.py").write_text("def note(run, metrics):\n    pass\n")
    train(config := BASE | PPO | {"run.callbacks": ["hook.py:note"], "run.steps": 300}, {"run.dir": "whole"})
    Path("hook.py").write_text("def note(run, metrics):\n    return None\n")
    result = train(config, as_if_killed_after(kept_in("whole")[0], "again"))
    assert result["why_inexact"] == "hook.py has changed since the checkpoint."


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("Forgetful", False),
        *(pytest.param(each, True, marks=pytest.mark.slow) for each in ("Walk", "Endless", "Walks", "Crowd", "Bout")),
    ],
)
def test_check_rehearses_a_replay(name, passes):
    warnings = check(BASE | PPO, {"env.id": wandering(name)})["warnings"]
    assert any("a resume will not be exact" in each for each in warnings) != passes


def test_a_resume_with_steps_left_but_no_update_still_ends_its_metrics():
    config = BASE | PPO | {"run.stop_at_return": -1e9, "run.return_window": 12, "run.keep_every_steps": None}
    config |= {
        "env.wrappers": [{"id": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 14}}],
        "env.kwargs.chance": 0,
    }
    train(config, {"run.dir": "whole"})  # Its twelfth episode ends at step 168, between two updates.

    class Stopping(TrainingMaster):
        def _shape_rewards(self, batch):
            counted.extend(batch.client[batch.acted])
            if len(counted) == 162:
                self.stop()

    counted = []
    stopping = config | {"master.class": Stopping, "run.dir": "broken"}
    assert train(stopping)["updates"] == train(stopping)["updates"] == summary("whole")["updates"]
    assert outcome("broken") == outcome("whole")


def test_params_from_a_callback_end_the_promise():
    result = train(BASE | PPO, callbacks=[lambda run, metrics: run.set_env_params({"level": 2})])
    assert (result["exact"], "a callback has set env params" in result["why_inexact"]) == (False, True)


@pytest.mark.parametrize("name", ["Pong", pytest.param("Seaquest", marks=pytest.mark.slow)])
def test_an_atari_games_state_is_complete_even_with_sticky_actions(name):
    make = atari_games(look_up(f"ALE/{name}-v5", ""), {}, AtariConfig(sticky_actions=0.75), deterministic=True)
    ours, other, rng = make(), make(), np.random.default_rng(0)
    ours.reset(seed=0), other.reset(seed=1)
    for _ in range(30):
        other.step(1)
        other.load_state_dict(unpack(pack(ours.state_dict())))
        other.np_random.bit_generator.state = ours.np_random.bit_generator.state
        for action in rng.integers(6, size=5):
            assert np.array_equal(ours.step(action)[0], other.step(action)[0])


@pytest.mark.slow
@pytest.mark.faults
@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", CASES)
def test_ten_kills_of_the_master_or_a_simulator_change_nothing(case):
    config = BASE | CASES[case] | {"run.steps": 30_000, "run.keep_every_steps": None, "run.checkpoint_seconds": 0.1}
    Path("config.json").write_text(json.dumps(config))
    train(config, {"run.dir": "whole"})
    words, rng = ["train", "--config", "config.json", "run.dir=broken"], random.Random(0)
    moments = sorted(rng.sample(range(25_000), 10), reverse=True)
    while moments:
        with started(*words, f"simulators.processes={rng.choice([1, 2, 3])}") as process:
            while moments:
                since = len(lines("broken", "episodes"))
                wait_for(lambda n=since: (log := lines("broken", "episodes"))[n:] and log[-1]["steps"] > moments[-1])
                moments.pop()
                family = process.children(recursive=True)
                if rng.random() < 0.5:
                    break
                rng.choice([each for each in alive(family) if "python" in each.name()]).kill()
                time.sleep(0.1)
            process.kill()
            wait_for(lambda family=family: not alive(family))
    assert command(*words).returncode == 0
    assert outcome("broken") == outcome("whole")
