"""A run on a tensor environment: its faults, refusals, resumes, evaluation and ranks."""

import json
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import NumpyToTorch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import checkpoint, lines, on_one_core, onnx_runner, summary
from tensor_fakes import PPO, SAC, SEEN, STATES, IsaacLab, IsaacLabWithLast, RslRl, built, config_for

from simmaster import ConfigError, RunError, evaluate, load_policy, train
from simmaster.cli.findings import describe_findings
from simmaster.replay.buffer import ReplayBuffer, SavedPart, Transitions
from simmaster.spaces.description import Spaces
from simmaster.tensor_envs.replay import DeviceReplayBuffer
from simmaster.tools.check import check
from simmaster.training.collector import Collector


@pytest.fixture(autouse=True)
def quickly():
    built.clear()
    with on_one_core():
        yield


def with_fault(fault, at=12):
    class Faulty(IsaacLabWithLast):
        def advance(self, action):
            assert action.isfinite().all()
            super().advance(action)
            if self.steps == at:
                fault(self)

    return Faulty


@pytest.mark.parametrize(
    ("field", "name", "algorithm"),
    [
        ("seen", r"observation\['policy'\]", PPO),
        ("secret", r"observation\['critic'\]", SAC),
        ("reward", "reward", PPO),
        ("last", r"last observation\['policy'\]", PPO),
    ],
)
def test_a_nan_is_named_and_spoils_no_weight(field, name, algorithm):
    source = with_fault(lambda task: getattr(task, field)[5].fill_(torch.nan))
    with pytest.raises(RunError, match=f"copy 5 of the environment at its step 12: the {name} is not finite"):
        train(config_for(source, 8000, algorithm))
    tensors, _ = checkpoint("out")
    assert built[0].steps <= 16
    assert tensors["default/steps"] > 0
    assert all(each.isfinite().all() for each in tensors.values())


def test_an_exception_ends_the_run_with_a_checkpoint():
    with pytest.raises(RunError, match=r"(?s)the environment failed in step at its step 12.*ZeroDivisionError"):
        train(config_for(with_fault(lambda task: 1 / 0), 8000))
    assert (checkpoint("out")[0]["default/updates"], summary("out")["status"], built[0].is_closed) == (
        2,
        "failed",
        True,
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda task: setattr(task, "reward", task.reward[1:]), r"rewards has shape \[15\], not \[16\]"),
        (lambda task: task.groups.pop("critic"), r"observation\['critic'\] is missing"),
        (lambda task: task.groups.update(policy=STATES), "not a tensor"),
        (lambda task: setattr(task, "last", task.last[:0]), r"info\['final_obs'\]\['policy'\] has shape \[0, 8\]"),
    ],
)
def test_a_broken_contract_is_named(fault, message):
    with pytest.raises(RunError, match=message):
        train(config_for(with_fault(fault, at=1), 80))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"simulators.max_restarts": 3}, "simulators.max_restarts cannot be used with a tensor environment"),
        ({"simulators.listen": "tcp://127.0.0.1:0"}, "simulators.listen cannot .* remote host"),
        ({"simulators.launcher": "ray"}, "simulators.launcher cannot"),
        ({"simulators.processes": 2}, "simulators.processes cannot"),
        ({"master.class": "simmaster:TrainingMaster"}, "master cannot"),
        ({"eval.env.kwargs.aim": True}, "eval.env cannot"),
        ({"eval": {}, "run.deterministic": True}, "eval with run.deterministic cannot"),
        ({"env.params.level": 1}, "env.params cannot reach"),
        ({"algorithm.name": "dqn"}, "dqn cannot be used with a tensor environment"),
        ({"algorithm.name": "finite_differences"}, "finite_differences cannot be used with a tensor environment"),
        ({"algorithm.name": "sac", "algorithm.hindsight": True}, "algorithm.hindsight cannot"),
        ({"algorithm.name": "sac", "algorithm.replay_size": 2}, "cannot hold one step"),
        ({"env.id": "CartPole-v1", "env.action_bound": 2}, "env.action_bound is for tensor environments"),
        ({"env.id": lambda: object(), "env.tensor": True}, "needs num_envs"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(changes, message):
    with pytest.raises(ConfigError, match=message):
        train({"env.id": IsaacLab, "run.dir": "out", "run.steps": 100} | changes)
    assert not Path("out").exists()
    assert all(each.is_closed for each in built)


class WithCurriculum(IsaacLab):
    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("algorithm", [PPO, SAC], ids=["ppo", "sac"])
def test_a_run_resumes_with_its_state_and_its_replay_buffer_and_exports(algorithm):
    train(config_for(WithCurriculum, 320, algorithm))
    second = train(config_for(WithCurriculum, 640, algorithm) | {"env.count": 8})
    assert (second["steps"], [each.steps for each in built]) == (640, [20, 60])
    assert lines("out", "metrics")[-1].get("replay_steps", 640) == 640
    if algorithm is PPO:
        action = load_policy("out").act({"policy": STATES[0], "critic": [0]}, greedy=True)
        assert onnx_runner("out")({"observation.policy": STATES[:1]})["action"][0] == pytest.approx(action, abs=1e-5)


@pytest.mark.parametrize("source", [WithCurriculum, RslRl])
def test_periodic_evaluation_borrows_the_one_instance(source):
    evaluation = {"eval": {"every_steps": 800, "episodes": 20, "greedy": True}, "algorithm.segment_steps": 3}
    result = train(config_for(source, 4800, PPO | evaluation, aim=True))
    scores = lines("out", "eval")
    assert (len(built), len(scores) > 1, result["eval_return_mean"] > 1.9) == (1, True, True)
    assert {length for each in scores for length in each["lengths"]} == {2}
    assert {len(each["returns"]) for each in scores} == {20}
    assert {episode["length"] for episode in lines("out", "episodes")} == {2}
    assert source is RslRl or built[0].steps == 4800 / 16 + 4  # Each evaluation but the last was undone.


class Lottery(IsaacLab):
    """An episode has 1 step and pays 1 in the first half of the copies, and has 20 that pay 0 in the rest."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)
        self.draws, self.common_step_counter = [], 0

    def reset(self, *, seed=None, options=None):
        self.generator, self.age = np.random.default_rng(seed), torch.zeros(self.num_envs)
        self.draws.append(self.generator.random())
        return super().reset()

    def step(self, action):
        time.sleep(0.005)  # So that the run lasts for several evaluations.
        is_short = torch.arange(self.num_envs) < self.num_envs // 2
        self.age, self.common_step_counter = self.age + 1, self.common_step_counter + 1
        ended = is_short | (self.age % 20 == 0)
        return self.groups, is_short.float(), ended, ended & False, {"log": {"level": np.float32(2)}}


def test_evaluations_leave_the_returns_the_draws_and_the_curriculum_as_training_has_them():
    python, generator = np.random.get_state()[1].copy(), torch.get_rng_state()  # noqa: NPY002
    assert (
        train(config_for(Lottery, 800, PPO | {"eval": {}}))["return_mean"] == lines("out", "metrics")[-1]["return_mean"]
    )
    assert (np.random.get_state()[1] == python).all()  # noqa: NPY002
    assert torch.equal(torch.get_rng_state(), generator)
    assert (lines("out", "eval")[0]["returns"], lines("out", "metrics")[-1]["env/level"]) == ([1] * 8 + [0] * 8, 2)
    train(config_for(Lottery, 4000, PPO | {"eval.every_steps": 400, "eval.episodes": 2}))
    in_training = [draw for draw in built[1].draws[1:] if draw != built[1].draws[-1]]  # Evaluations share one seed.
    assert len({*in_training}) == len(in_training) > 1
    assert built[1].common_step_counter == 4000 / 16 + 1  # The last evaluation took one step.


def test_an_evaluation_that_is_cut_short_scores_no_more_than_its_episodes():
    train(config_for(RslRl, 80, PPO | {"eval": {"episodes": 2, "max_steps": 1}, "algorithm.segment_steps": 4}))
    assert len(lines("out", "eval")[0]["returns"]) == 2


def test_copies_that_were_not_reset_keep_their_masks():
    class Picky(gymnasium.Env):
        observation_space, action_space = SEEN, spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return STATES[0], {"action_mask": np.int8([1, 1, 0])}

        def step(self, action):
            assert action != 2
            return STATES[0], 0.0, self.np_random.random() < 0.3, False, {"action_mask": np.int8([1, 1, 0])}

    def make(num_envs):
        return NumpyToTorch(SyncVectorEnv([Picky] * num_envs, autoreset_mode="Disabled"))

    assert train(config_for(make, 800))["steps"] == 800


def test_a_target_that_is_met_during_a_rollout_ends_the_run_well(monkeypatch):
    """Another rank's episodes can do that."""
    step = Collector.step

    def meeting_the_target(self, *arguments):
        self.stats.reached = self.steps == 7 * 16
        step(self, *arguments)

    monkeypatch.setattr(Collector, "step", meeting_the_target)
    assert train(config_for(IsaacLab, 800))["stop_reason"] == "stop_at_return"


def test_episodes_that_were_given_a_random_age_are_not_scored(monkeypatch):
    monkeypatch.setitem(gymnasium.Env.metadata, "autoreset_mode", "NextStep")  # As older Gymnasiums may leave it.
    train({"env.id": "simmaster/Trot-v0", "env.kwargs.max_episode_length": 4, "run.dir": "out", "run.steps": 2048})
    episodes = lines("out", "episodes")
    assert {each["length"] for each in episodes} == {4}
    assert len(episodes) == 32 * 15


def test_a_deterministic_run_repeats():
    config = {"env.id": "simmaster/Trot-v0", "run.deterministic": True, "run.steps": 960, "algorithm.max_lag": 1} | PPO
    digests = [
        train(config, {"run.seed": seed, "run.dir": f"{n}"})["weights_sha256"] for n, seed in enumerate([0, 0, 1])
    ]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("algorithm", [PPO, SAC], ids=["ppo", "sac"])
def test_check_builds_it_once(monkeypatch, algorithm):
    monkeypatch.setattr("simmaster.tools.trial._STEPS", 20)
    findings = check(config_for(IsaacLab, 80_000, algorithm), {})
    assert (len(built), findings["environment"]["return_mean"], findings["warnings"]) == (1, 2, [])
    assert ("Box(-1.0, 1.0" in findings["action_space"]) == (algorithm is SAC)
    assert "over all the copies" in describe_findings(findings)


def test_eval_records_a_video_of_the_first_copy():
    class Rendered(IsaacLab):
        def __init__(self, num_envs, render_mode=None):
            super().__init__(num_envs)

        def render(self):
            return torch.full((self.num_envs, 8, 8, 3), 100 * self.steps, dtype=torch.uint8)

    train(config_for(Rendered, 80))
    evaluate("out", {"env.id": Rendered}, episodes=1, video="first.gif")
    with Image.open("first.gif") as video:
        assert video.n_frames == 3


def test_a_factory_that_takes_no_device_is_called_before_torch_is_imported():
    Path("early.py").write_text(
        "import sys\n"
        "def make(num_envs):\n"
        "    assert 'torch' not in sys.modules\n"
        "    from simmaster.tensor_envs.trot import Trot\n"
        "    return Trot(num_envs)\n"
    )
    command = [sys.executable, "-m", "simmaster", "train", "env.id=early.py:make", "env.tensor=true", "run.steps=1"]
    subprocess.run([*command, "run.dir=out"], check=True, capture_output=True)
    assert summary("out")["steps"] == 32 * 64


@pytest.mark.slow
def test_each_rank_has_an_environment_of_its_own():
    helpers = Path(__file__).parents[1] / "helpers"
    config = config_for(f"{helpers}/tensor_fakes.py:IsaacLab", 6400, PPO | {"eval": {"greedy": True}}, aim=True)
    Path("ranks.yaml").write_text(json.dumps(config))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *rendezvous, "-m", "simmaster.run", "--config", "ranks.yaml"], check=True, timeout=200)
    first, second = summary("out")["ranks"]
    assert first == second
    assert (first["steps"], summary("out")["eval_return_mean"] > 1.9) == (3200, True)
    assert {episode["client"] for episode in lines("out", "episodes")} == {f"copy-{n}" for n in range(16)}


@settings(max_examples=25)
@given(
    st.integers(3, 20), st.lists(st.lists(st.sampled_from("...te-"), min_size=3, max_size=3), min_size=1, max_size=12)
)
def test_the_devices_buffer_equals_the_hosts(capacity, script):
    """In `script`, each copy's step goes on, meets a time limit, ends, or is spent on a reset."""
    shared = Spaces(spaces.Dict(x=SEEN), SEEN)
    ours, theirs = DeviceReplayBuffer(shared, capacity, torch.device("cpu")), ReplayBuffer(shared, capacity, {})
    rng, first, counts = np.random.default_rng(0), np.ones(3, bool), np.zeros(3, int)
    for marks in map(np.array, script):
        if len(copies := np.flatnonzero(marks != "-")):
            seen, following, action = rng.random((3, len(copies), 8), np.float32)
            counts[copies] += 1
            flags = marks[copies] == "e", marks[copies] == "t"
            fields = first[copies], {"/x": seen}, seen[:, :0], action, seen[:, 0], *flags, {"/x": following}, None, None
            ours.add(Transitions(copies, 0 * copies, *fields, {}))
            theirs.add(Transitions(copies, counts[copies], *fields, {}))
        first = marks != "."
    restored, numbers = DeviceReplayBuffer(shared, capacity, torch.device("cpu")), np.arange(theirs.oldest, theirs.end)
    assert (ours.oldest, ours.end) == (theirs.oldest, theirs.end)
    if len(numbers):
        restored.restore([SavedPart(len(ours), lambda: ours.export(ours.oldest))], len(ours), ours.end)
        for buffer in (ours, restored):
            assert np.array_equal(buffer.ahead(numbers, 4), theirs.ahead(numbers, 4))
            assert np.array_equal(buffer.column("action", numbers), theirs.column("action", numbers))
            assert np.array_equal(buffer.observations(numbers, True)["/x"], theirs.observations(numbers, True)["/x"])
