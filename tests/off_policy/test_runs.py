"""Off-policy runs: pacing, exploration, saving the replay buffer, demonstrations, and what is refused."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
import torch
from games import game
from gymnasium import spaces
from replayed import Corridor, Film, replayed, run
from support import PlainClient, checkpoint, free_port, lines, run_toy, slow, wait_for
from toys import Aim, Toy, toy

import simmaster
from simmaster import ConfigError, RunError, evaluate, load_policy
from simmaster.config.loading import load_config
from simmaster.envs.stacks import find_stacks
from simmaster.envs.toys.reach import Reach
from simmaster.learn.replayed.learner import ReplayLearner
from simmaster.rundir.checkpoint_file import read_checkpoint
from simmaster.tools.check import check

REACH = "simmaster/Reach-v0"


@pytest.fixture
def buffers(monkeypatch):
    """Each run's replay buffer: its contents when it was restored, and the buffer itself."""
    found, init, restore = [], ReplayLearner.__init__, ReplayLearner.restore_replay

    def note_buffer(self, *arguments):
        init(self, *arguments)
        found.append({"sampler": self.sampler})

    def note_contents(self, *arguments):
        restore(self, *arguments)
        found[-1]["restored"] = contents(self.sampler)

    monkeypatch.setattr(ReplayLearner, "__init__", note_buffer)
    monkeypatch.setattr(ReplayLearner, "restore_replay", note_contents)
    return found


def contents(sampler):
    buffer = sampler.buffer
    if not len(numbers := np.arange(buffer.oldest, buffer.end)):
        return {"number": numbers}
    columns = {
        name: buffer.column(name, numbers) for name in ("action", "reward", "terminated", "truncated", "following")
    }
    seen = {"observation": buffer.observations(numbers), "next": buffer.observations(numbers, following=True)}
    return columns | seen | {"number": numbers, "priorities": sampler.saved_priorities()}


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("simmaster.replay.parts.PART_BYTES", 4000)


def files():
    return sorted(Path("out/replay").iterdir())


@pytest.mark.usefixtures("small_parts")
def test_a_resume_has_the_same_buffer_and_old_parts_are_deleted(buffers):
    settings = {"algorithm.replay_size": 200, "run.checkpoint_seconds": 0.01}
    for steps in (1000, 1020, 1040, 1060):
        run("dqn", "CartPole-v1", steps, settings)
    for before, after in itertools.pairwise(buffers):
        np.testing.assert_equal(after["restored"], contents(before["sampler"]))
    assert len(buffers[1]["restored"]["number"]) == 200
    assert min(int(path.name.split("-")[1]) for path in files()) > 600


@pytest.mark.usefixtures("small_parts")
def test_a_damaged_part_is_named_and_once_it_is_deleted_the_rest_is_used(buffers, caplog):
    run("dqn", Corridor, 400)
    victim = Path("out/replay", checkpoint("out")[1]["replay"]["default"][1])
    size, data = len(safetensors.numpy.load_file(victim)["reward"]), victim.read_bytes()
    victim.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(ConfigError, match=f"{victim.name} is damaged.*delete it to resume without its {size} steps"):
        run("dqn", Corridor, 450)
    victim.unlink()
    run("dqn", Corridor, 450)
    assert f"{victim.name} is missing" in caplog.text
    assert len(buffers[-1]["restored"]["number"]) == len(buffers[0]["sampler"].buffer) - size


def test_a_run_without_its_replay_folder_fills_the_buffer_before_it_learns_again(caplog):
    first = run("dqn", Corridor, 200, settings := {"algorithm.learning_starts": 100})
    shutil.rmtree("out/replay")
    second = run("dqn", Corridor, 400, settings)
    assert "goes on without" in caplog.text
    assert second["updates"] - first["updates"] == (second["steps"] - first["steps"] - 100) // 2


class Numbered(Toy):
    """Shows how many steps it has ever taken, and pays that."""

    length = 7

    def observe(self):
        return np.float32([self.total])

    def pay(self, action):
        return float(self.total)


@pytest.mark.faults
@pytest.mark.parametrize("moment", [1000, *slow(300, 3000, 6000)])
def test_after_sigkill_the_buffer_is_the_checkpoints(buffers, moment):
    settings = {"algorithm.name": "dqn", "env.id": f"{__file__}:Numbered", "run.dir": "out", "simulators.processes": 0}
    settings |= {"algorithm.updates_per_step": 0.1, "algorithm.learning_starts": 100, "run.checkpoint_seconds": 0.1}
    code = f"import simmaster, simmaster.replay.parts as p; p.PART_BYTES = 9000; simmaster.train({settings})"
    helpers = {"PYTHONPATH": str(Path(toy("")).parent)}
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | helpers) as process:
        try:
            wait_for(lambda: any(int(path.stem[5:]) > moment for path in Path("out/checkpoints").glob("step-*")))
            time.sleep(0.05)  # So that it has gone on beyond the checkpoint.
        finally:
            process.send_signal(signal.SIGKILL)
    saved = read_checkpoint("out")
    simmaster.train(settings, {"run.steps": saved.facts["steps"] + 50})
    held = buffers[0]["restored"]
    assert held["number"].tolist() == list(range(saved.tensors("default/")["steps"]))
    np.testing.assert_array_equal(held["observation"][""][:, 0] + 1, held["reward"])
    linked = held["following"] >= 0
    np.testing.assert_array_equal(held["next"][""][linked], held["observation"][""][held["following"][linked]])
    assert 0.8 < linked.mean() < 6 / 7 + 0.01


@pytest.mark.slow
@pytest.mark.faults
def test_a_simulator_that_crashes_is_restarted_and_its_two_lives_are_never_joined(buffers):
    settings = {"simulators.processes": 1, "env.count": 2}
    assert run("dqn", replayed("Mortal"), 250, settings)["restarts"] >= 1
    held = contents(buffers[0]["sampler"])
    linked = held["following"] >= 0
    np.testing.assert_array_equal(held["next"][""][linked], held["observation"][""][held["following"][linked]])
    assert 4 <= (~linked & ~held["terminated"]).sum() <= 6  # Two clients in each of two or three lives.


def test_acting_waits_for_a_slow_learner_and_overlaps_it(monkeypatch):
    taken, leads, update = [], [], ReplayLearner.update

    class Counted(Corridor):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    def slowly(self, *arguments):
        time.sleep(0.02)
        leads.append(len(taken) - self.steps)
        return update(self, *arguments)

    monkeypatch.setattr(ReplayLearner, "update", slowly)
    run("dqn", Counted, 300, {"algorithm.update_every": 16, "env.count": 2})
    assert 16 + 8 < max(leads) <= 3 * 16


def test_the_first_steps_are_random_and_then_each_client_explores_at_a_rate_of_its_own():
    class Lever(Toy):
        length = 50

        def pay(self, action):
            return float(action == 0)

    run(
        "dqn",
        Lever,
        2400,
        {
            "algorithm.learning_starts": 400,
            "algorithm.epsilon": 0.8,
            "algorithm.epsilon_spread": 7,
            "algorithm.gamma": 0,
        },
    )
    episodes, late = lines("out", "episodes"), {}
    for each in episodes[-32:]:
        late.setdefault(each["client"], []).append(each["return"])
    assert np.mean([each["return"] for each in episodes[:8]]) == pytest.approx(25, abs=3)
    mistakes = sorted(1 - np.mean(returns) / 50 for returns in late.values())
    assert mistakes[0] < 0.15 < 0.27 < mistakes[-1]  # Half of 0.8 to the powers of about 7.7 and 1.7.


@pytest.mark.parametrize("algorithm", ["dqn", *slow("sac")])
def test_a_deterministic_run_repeats_whatever_the_processes(algorithm):
    env_id, settings = {"dqn": "CartPole-v1", "sac": "Pendulum-v1"}[algorithm], {"run.deterministic": True}
    runs = [run(algorithm, env_id, 500, settings | {"simulators.processes": n, "run.dir": f"out{n}"}) for n in (0, 2)]
    assert runs[0]["weights_sha256"] == runs[1]["weights_sha256"]


def stacked(frames):
    return {"env.wrappers": {"id": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": frames}}}


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        ({"env.id": "ALE/Pong-v5"}, {"": (84 * 84, 4, 1)}),
        ({"env.id": Film} | stacked(3), {"": (1, 3, 24 * 24)}),
        ({"env.id": Film}, {}),
    ],
    ids=["atari", "a wrapper", "no stack"],
)
def test_stacks_are_found_by_playing(env, wanted):
    assert find_stacks(load_config(env), "default", 0) == wanted


@pytest.mark.parametrize("algorithm", ["dqn", *slow("sac")])
def test_stacked_images_are_kept_once_in_ram_and_on_the_disk(algorithm):
    settings = stacked(4) | {
        "policy.network_kwargs": {},
        "algorithm.updates_per_step": 0.02,
        "algorithm.replay_size": 1000,
    }
    acted = spaces.Box(-1, 1, (2,)) if algorithm == "sac" else spaces.Discrete(2)
    config = {"env.id": Film, "env.kwargs.action_space": acted, "algorithm.name": algorithm, "simulators.processes": 0}
    assert 24 * 24 < check(config, settings)["memory_bytes"]["replay"] / 1000 < 1.3 * 24 * 24
    summary = simmaster.train(config | {"run.dir": "out", "run.steps": 400}, settings)
    listed = checkpoint("out")[1]["replay"]["default"]
    assert summary["updates"] > 0
    assert sum(Path("out/replay", name).stat().st_size for name in listed) < 1.5 * 24 * 24 * summary["steps"]


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_policy_load_brings_the_critics_and_another_kind_is_refused(algorithm):
    name = replayed("Corridor")
    run(algorithm, name, 300, continuous=algorithm == "sac")
    config = {"env": {"id": name, "kwargs": {"continuous": algorithm == "sac"}}, "algorithm.name": algorithm}
    config |= {"simulators.processes": 0, "run.dir": "next", "run.steps": 20, "algorithm.learning_starts": 100}
    simmaster.train(config, {"policy.load": "out"})
    (loaded := load_policy("next")).save("policy.safetensors")
    assert loaded.value(0) == load_policy("policy.safetensors").value(0) == pytest.approx(load_policy("out").value(0))
    with pytest.raises(ConfigError, match=r"ppo trains one of the kind actor_critic.*load_strict=false"):
        simmaster.train({"env": config["env"], "policy.load": "out", "simulators.processes": 0, "run.dir": "ppo"})


def test_policy_load_brings_sacs_learned_temperature_unless_another_is_set():
    run("sac", replayed("Corridor"), 300, {"algorithm.temperature": 0.5}, continuous=True)
    settings = {"policy.load": "out", "run.dir": "next", "algorithm.learning_starts": 100}
    run("sac", replayed("Corridor"), 20, settings, continuous=True)
    learned, loaded = (checkpoint(each)[0]["default/algorithm.log_temperature"].exp() for each in ("out", "next"))
    assert 0.1 < loaded == learned < 0.499
    run("sac", replayed("Corridor"), 20, settings | {"run.dir": "own", "algorithm.temperature": 2}, continuous=True)
    assert checkpoint("own")[0]["default/algorithm.log_temperature"].exp() == pytest.approx(2)


@pytest.mark.parametrize("epochs", [0, *slow("auto")])
@pytest.mark.parametrize("algorithm", ["dqn", *slow("sac")])
def test_demonstrations_fill_the_buffer_with_their_rewards_and_endings(buffers, algorithm, epochs):
    kwargs = {"continuous": algorithm == "sac", "time_limit": True, "wage": 3.0}
    run(algorithm, replayed("Corridor"), 8, {"run.dir": "expert"}, **kwargs)
    evaluate("expert", episodes=5, record="data")
    settings = {"demonstrations": {"dataset": "data", "clone_epochs": epochs}, "algorithm.learning_starts": 20}
    summary = run(algorithm, replayed("Corridor"), 40, settings, **kwargs)
    held = contents(buffers[-1]["sampler"])
    assert (len(held["number"]), summary["updates"]) == (20 + summary["steps"], summary["steps"] // 2)
    assert (held["observation"][""][:20].tolist(), held["next"][""][:20].tolist()) == (
        [0, 1, 2, 3] * 5,
        [1, 2, 3, 0] * 5,
    )
    assert (held["truncated"][:20].tolist(), held["terminated"].any(), set(held["reward"])) == (
        [0, 0, 0, 1] * 5,
        False,
        {3},
    )


class OneAtATime(Reach):
    """Its reward was written for single goals, and gives one number for a whole batch. It ends at the goal."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -float(np.abs(achieved_goal - desired_goal).max() > 0.1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal).max(-1) < 0.1


@pytest.mark.parametrize(("env_id", "processes"), [(REACH, 1), (OneAtATime, 0)], ids=["batches", "single rows"])
def test_most_goals_become_ones_reached_later_in_the_episode_with_their_rewards(monkeypatch, env_id, processes):
    samples, minibatches = [], ReplayLearner._minibatches
    spy = lambda self, sample, parts: samples.append((self.sampler.buffer, sample)) or minibatches(self, sample, parts)  # noqa: E731
    monkeypatch.setattr(ReplayLearner, "_minibatches", spy)
    run("dqn", env_id, 400, {"simulators.processes": processes, "env.count": 2}, discrete=True)
    buffer, (columns, _, numbers, _) = samples[-1]
    goal, achieved = columns.observation["/desired_goal"], columns.next_observation["/achieved_goal"]
    np.testing.assert_array_equal(goal, columns.next_observation["/desired_goal"])
    np.testing.assert_array_equal(columns.reward, np.where((goal == achieved).all(1), 0, -1))
    np.testing.assert_array_equal(columns.discount == 0, (columns.reward == 0) & (env_id is OneAtATime))
    changed = (goal != buffer.observations(numbers)["/desired_goal"]).any(1)
    assert 0.7 < changed.mean() < 0.9
    for number, new in zip(numbers[changed], goal[changed], strict=True):
        later = buffer.observations(buffer.ahead(np.array([number]), 50)[:, 0], following=True)["/achieved_goal"]
        assert (later == new).all(1).any()


def test_a_wrapper_that_changes_the_reward_but_not_compute_reward_is_warned_of(caplog):
    def tripled():
        return gymnasium.wrappers.TransformReward(Reach(), lambda reward: 3 * reward)

    run("sac", tripled, 40)
    [warning] = check({"env.id": tripled, "algorithm.name": "sac", "simulators.processes": 0}, {})["warnings"]
    assert warning.startswith("compute_reward gives -1 for a step whose reward was -3")
    assert warning in caplog.text


class Costly(Reach):
    """Its reward reads the info. It has the stub of a base class for `compute_terminated`."""

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"cost": 0.0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - (
            info["cost"] if type(info) is not dict else 0
        )

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


def test_compute_reward_gets_the_infos_that_are_kept_and_a_missing_one_is_named():
    with pytest.raises(RunError, match=r"env\.info_keys\. Add 'cost'"):
        run("sac", Costly, 40)
    assert run("sac", Costly, 40, {"env.info_keys": "cost", "run.dir": "kept"})["updates"] > 0


class Goalless(Aim):
    observation_space = Reach().observation_space

    def observe(self):
        return self.observation_space.sample()


OUTSIDE = {"simulators.launcher": "none", "simulators.listen": "tcp://127.0.0.1:0", "env.id": None}
GOAL = {"type": "discrete", "n": 3}
REFUSALS = {
    "sac needs continuous actions, but they are Discrete.*Use dqn or ppo": ("sac", "CartPole-v1", {}),
    "dqn needs discrete actions, but they are Box.*Use sac or ppo": ("dqn", "Pendulum-v1", {}),
    "needs Box actions with finite bounds": ("sac", Toy, {"env.kwargs.action_space": spaces.Box(0, np.inf, (1,))}),
    "sac cannot be used with policy.recurrent": ("sac", Aim, {"policy.recurrent": "gru"}),
    "has no method compute_reward.*algorithm.hindsight=false": ("sac", Goalless, {}),
    "hindsight needs a Dict observation with achieved_goal": ("sac", Aim, {"algorithm.hindsight": True}),
    "hindsight cannot be used with policy.recurrent": (
        "dqn",
        REACH,
        {"env.kwargs.discrete": True, "policy.recurrent": "gru"},
    ),
    "of it for the replay buffer.*Lower algorithm.replay_size": ("dqn", Corridor, {"algorithm.replay_size": 1e12}),
    "this algorithm cannot train beta": ("sac", Aim, {"policy.distribution": "beta"}),
    "policy.critics has no meaning": ("dqn", Corridor, {"policy.critics.count": 3}),
    "action_noise is for Box actions": ("dqn", Corridor, {"algorithm.action_noise": 0.1}),
    "batch_size.*minibatch_size": ("dqn", Corridor, {"algorithm.batch_size": 64}),
    "buffer_size.*replay_size": ("dqn", Corridor, {"algorithm.buffer_size": 64}),
    "updates_per_step must be auto or a number": ("dqn", Corridor, {"algorithm.updates_per_step": "often"}),
}


@pytest.mark.parametrize(("message", "case"), REFUSALS.items(), ids=REFUSALS)
def test_what_cannot_work_is_refused_at_the_start_with_the_fix(message, case):
    algorithm, env_id, settings = case
    with pytest.raises(ConfigError, match=message):
        run(algorithm, env_id, 100, settings)
    assert not Path("out/checkpoints").exists()


def test_hindsight_needs_an_environment_of_its_own():
    goals = {"type": "dict", "spaces": {"achieved_goal": GOAL, "desired_goal": GOAL}}
    with pytest.raises(ConfigError, match=r"needs env\.id"):
        simmaster.train(OUTSIDE | {"env.observation_space": goals, "env.action_space": GOAL, "algorithm.name": "dqn"})


def test_a_buffer_that_the_disk_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    with pytest.raises(ConfigError, match=r"the replay buffer needs .* the disk has .* Lower algorithm\.replay_size"):
        run("dqn", Corridor, 100)


def test_check_says_how_many_updates_a_budget_buys_and_suggests_replay_when_they_are_few():
    config = {"env.id": "Pendulum-v1", "run.steps": 30_000, "simulators.processes": 0}
    few, many = (check(config, {"algorithm.name": name}) for name in ("ppo", "sac"))
    assert (few["updates"], many["updates"], many["config"]["env"]["count"]) == (15, 28_500, 4)
    assert ("algorithm.name=sac" in few["warnings"][0], many["warnings"]) == (True, [])


class Forgetful(simmaster.OffPolicyAlgorithm):
    mistake: str

    def setup(self, policy):
        target = self.target_of(policy)
        if self.mistake != "target":
            self.target = target

    def update(self, policy, batch):
        values = policy.value_of(batch.encode(policy), batch.action)
        loss = batch.mean(values[:, None] - batch.reward if self.mistake == "shape" else values)
        self.minimize(
            loss / 0 if self.mistake == "infinite" else loss, self.target if self.mistake == "parts" else policy
        )
        return loss if self.mistake == "result" else {}


@pytest.mark.parametrize(
    ("mistake", "message"),
    {
        "target": "must keep each target network as an attribute",
        "shape": "mean takes one number for each row",
        "parts": "Forgetful.update.*only target networks",
        "result": "Forgetful.update.*not a dict of metrics",
        "infinite": "Forgetful.update.* is not finite",
        "priorities": "Forgetful.update.*never calls batch.prioritize",
    }.items(),
)
def test_a_mistake_in_the_users_algorithm_is_named_and_spoils_no_weight(mistake, message):
    with pytest.raises((ConfigError, RunError), match=message):
        run(Forgetful, Corridor, 100, {"algorithm.mistake": mistake, "algorithm.prioritized": True})
    assert mistake == "target" or all(each.isfinite().all() for each in checkpoint("out")[0].values())


@pytest.mark.parametrize("steps", [300, *slow(2500)])
def test_the_td3_example_trains_only_what_each_loss_names_and_its_targets_follow(steps):
    name = f"{Path(__file__).parents[2]}/examples/td3.py:TD3"
    settings = {"policy.network_kwargs.hidden": [32], "policy.critics.hidden": [32], "algorithm.minibatch_size": 32}
    summary = run(name, toy("Aim"), steps, settings | {"algorithm.lr": 5e-3, "algorithm.target_tau": 1})
    saved, updates = checkpoint("out")[0], summary["updates"]
    counts = [
        saved[f"default/optimizer.policy.{part}.weight.step"] for part in ("critics.networks.0.0", "heads.0.mean")
    ]
    assert counts == [updates, (updates + 1) // 2]
    weights = (saved[f"default/{owner}.heads.0.mean.weight"] for owner in ("policy", "algorithm.target"))
    assert torch.equal(*weights) == (updates % 2 == 0)
    assert steps < 2500 or evaluate("out", episodes=20)["return_mean"] > 1.85


def test_the_policies_of_one_run_may_learn_on_and_off_policy_and_any_kind_may_be_frozen():
    config = {"env.id": game("Cues"), "env.count": 4, "simulators.processes": 0, "run.steps": 300}
    policies = {"a": {"agents": "A", "algorithm": {"name": "dqn"}}, "b": {"agents": "B"}}
    first = simmaster.train(config | {"policies": policies, "run.dir": "out"})["policies"]
    assert first["a"]["updates"] > 10 > first["b"]["updates"] > 0
    again = simmaster.train("out/config.yaml", {"run.dir": "out", "run.steps": 400})["policies"]
    assert again["a"]["updates"] > first["a"]["updates"]
    for algorithm, frozen, trained in [("dqn", "b", "a"), ("ppo", "a", "b")]:
        entries = {
            frozen: {"agents": frozen.upper(), "load": "out", "train": False},
            trained: {"agents": trained.upper()},
        }
        later = simmaster.train(config | {"policies": entries, "algorithm.name": algorithm, "run.dir": algorithm})
        assert later["policies"][frozen]["weights_sha256"] == again[frozen]["weights_sha256"]


@pytest.mark.slow
def test_dqn_learns_from_an_outside_simulator_in_the_plain_form(context):
    port, results = free_port(), []
    config = OUTSIDE | {"simulators.listen": f"tcp://127.0.0.1:{port}", "algorithm.name": "dqn", "run.dir": "out"}
    config |= {"env.observation_space": GOAL, "env.action_space": GOAL, "run.steps": 1000, "env.count": 1}
    trainer = threading.Thread(target=lambda: results.append(simmaster.train(config)))
    trainer.start()
    client, reward = PlainClient(context, [f"tcp://127.0.0.1:{port + each}" for each in (0, 1)]), 0.0
    for step in range(1000):
        reward = float(client.ask(step % 3, reward, step > 0) == step % 3)
    client.send(0, reward, True)
    trainer.join()
    assert results[0]["status"] == "finished"
    assert list(map(load_policy("out").act, range(3))) == [0, 1, 2]


@pytest.mark.parametrize(("algorithm", "kind"), [("dqn", "q_network"), ("sac", "actor_and_q")])
def test_weights_from_ppo_do_not_bring_its_scale_of_returns(algorithm, kind):
    run_toy(replayed("Corridor"), 256, {"run.dir": "ppo"}, continuous=algorithm == "sac", wage=100.0)
    settings = {"policy": {"load": "ppo", "kind": kind, "load_strict": False}, "policy.network_kwargs.hidden": [64, 64]}
    run(algorithm, replayed("Corridor"), 60, settings, continuous=algorithm == "sac")
    assert checkpoint("ppo")[0]["default/policy.returns.shift"] > 50
    assert abs(load_policy("out").value(0)) < 10


@pytest.mark.parametrize(("algorithm", "part"), [("dqn", "value_head"), ("sac", "critics")])
def test_frozen_values_keep_their_statistics_and_their_scale(algorithm, part):
    run(algorithm, Corridor, 60, {"run.dir": "first"}, continuous=algorithm == "sac")
    run(algorithm, Corridor, 60, {"policy": {"load": "first", "freeze": part}}, continuous=algorithm == "sac", wage=9.0)
    before, after = checkpoint("first")[0], checkpoint("out")[0]
    names = [name for name in before if name.startswith("default/policy.")]
    changed = {name.split(".")[1] for name in names if not torch.equal(before[name], after[name])}
    assert "actor" in changed
    assert not changed & {part, "returns"}


class Sometimes(Corridor):
    """Pays a fortune, and reports a vector, only in a run's first life."""

    is_first_life = True

    def pay(self, action):
        return 1000.0 if self.is_first_life else 1.0

    def info(self):
        return {"force": np.float32([1, 2])} if self.is_first_life else {}


def test_a_resume_keeps_what_only_the_earlier_steps_had_shown(buffers, monkeypatch):
    settings = {"algorithm.learning_starts": 100, "env.info_keys": ["force"]}
    first = run("dqn", Sometimes, 40, settings)
    monkeypatch.setattr(Sometimes, "is_first_life", False)
    run("dqn", Sometimes, 140, settings)
    assert buffers[1]["sampler"].buffer.infos(np.arange(140))["force"].sum(0).tolist() == [
        first["steps"],
        2 * first["steps"],
    ]
    assert checkpoint("out")[0]["default/policy.returns.scale"] < 10 / 3000


def test_the_files_stay_within_their_bound_however_rare_the_timed_checkpoints_are(monkeypatch):
    for module in ("replay.parts", "rundir.replay_files"):
        monkeypatch.setattr(f"simmaster.{module}.PART_BYTES", 2000)
    settings = {"algorithm.replay_size": 100, "algorithm.updates_per_step": 0.1, "algorithm.update_every": 16}
    run("dqn", Corridor, 4000, settings | {"run.return_window": 10**4})
    assert min(int(path.name.split("-")[1]) for path in files()) > 2000
