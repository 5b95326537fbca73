import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import safetensors.torch
from PIL import Image
from support import checkpoint, command, run_toy
from toys import Faulty, Toy

from simmaster import ConfigError, RunError, evaluate, load_policy, train

PRINTS = "from toys import RandomStart\nprint('banner')\ndef make():\n    print('built')\n    return RandomStart()"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_toy("simmaster/Recall-v0", 200, {"run.dir": tmp_path_factory.mktemp("run")}, delay=3)["run_dir"]


def test_a_seed_repeats_the_episodes_and_an_override_changes_the_environment(run):
    returns = [evaluate(run, episodes=50, seed=seed)["returns"] for seed in (1, 1, 2)]
    assert returns[0] == returns[1] != returns[2]
    assert evaluate(run, {"env.kwargs.delay": 7}, episodes=3)["lengths"] == [8] * 3


def test_json_is_all_that_reaches_standard_output():
    Path("noisy.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[1] / 'helpers')!r})\n{PRINTS}"
    )
    result = command("eval", run_toy("noisy.py:make", 50)["run_dir"], "--json", "--episodes", 3)
    found = json.loads(result.stdout)
    assert (len(found["returns"]), found["return_mean"]) == (3, pytest.approx(np.mean(found["returns"])))
    assert "built" in result.stderr


def test_the_best_checkpoint_or_any_other_may_be_chosen(run):
    shutil.copytree(run, "copy")
    shutil.copy(first := min(Path("copy/checkpoints").glob("step-*")), "copy/checkpoints/best.safetensors")
    assert [evaluate("copy", best=True)["steps"], evaluate(first)["steps"]] == [0, 0]
    assert evaluate("copy")["steps"] >= 200


def test_a_policy_loads_without_its_environment_which_eval_asks_for_again():
    Path("gone.py").write_text("from toys import Toy")
    run_dir = run_toy("gone.py:Toy", 50)["run_dir"]
    Path("gone.py").unlink()
    assert load_policy(run_dir, "default").act([0]) in (0, 1)
    run_dir = run_toy(lambda: Toy(), 50)["run_dir"]
    assert load_policy(run_dir).act([0]) in (0, 1)
    with pytest.raises(ConfigError, match=r"env\.id was a Python object"):
        evaluate(run_dir)
    assert evaluate(run_dir, {"env.id": Toy})["return_mean"] == 3


def test_a_gif_holds_the_first_episode_from_its_first_frame_to_its_last(run):
    evaluate(run, episodes=3, video="films/one.gif")
    with Image.open("films/one.gif") as film:
        frames = [
            (film.seek(i), film.info["duration"], np.asarray(film.convert("L")))[1:] for i in range(film.n_frames)
        ]
    assert sum(duration for duration, _ in frames) == 5 * 250
    assert [bool(frame.max() > 150) for _, frame in frames] == [True, False, True, True]


@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Breakout-v5", "vector"])
def test_an_mp4_has_a_frame_for_each_step(env, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    settings = {"env.id": env, "env.count": 2, "run.steps": 8, "simulators.processes": 0}
    if env == "vector":
        settings |= {"env.id": "gymnasium:make_vec", "env.kwargs": {"id": "CartPole-v1", "vectorization_mode": "sync"}}
    [length] = evaluate(train(settings)["run_dir"], episodes=1, video="one.mp4")["lengths"]
    reader = imageio_ffmpeg.read_frames("one.mp4")
    next(reader)
    frames = list(reader)
    assert len(frames) == length + 1
    assert frames[0] != frames[-1]


def test_a_loaded_policy_is_refused_with_advice_that_works(run):
    with pytest.raises(ConfigError, match=r"policy.save\(path\)"):
        evaluate(policy := load_policy(run))
    policy.save("policy.safetensors")
    assert len(evaluate("policy.safetensors", {"env.id": "simmaster/Recall-v0"}, episodes=2)["returns"]) == 2


def test_a_wrapper_that_was_an_object_is_given_again_by_the_key_that_the_error_names():
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    folder = run_toy("CartPole-v1", 50, {"env.wrappers": [Doubled]})["run_dir"]
    with pytest.raises(ConfigError, match=r"env\.wrappers\.0\.id was a Python object"):
        evaluate(folder)
    scores = evaluate(folder, {"env.wrappers.0.id": Doubled}, episodes=1)
    assert scores["returns"] == [2 * scores["lengths"][0]]


def test_whole_numbers_may_be_floats_or_numpys(run):
    assert evaluate(run, episodes=2.0, seed=np.int64(1)) == evaluate(run, episodes=2, seed=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"run_dir": "nowhere"}, "nowhere does not exist"),
        ({"run_dir": "."}, "is not a run folder"),
        ({"video": "film.avi"}, "must end in .gif or .mp4"),
        ({"video": "film.mp4"}, "pip install imageio-ffmpeg"),
        ({"overrides": {"algorithm.lr": 1}}, "algorithm.lr has no effect here"),
        ({"overrides": {"env.kwargs.cues": 3}}, "the environment's spaces are"),
        ({"overrides": {"policy.recurrent": "gru"}}, "policy.recurrent has no effect here"),
        ({"overrides": {"policy.network_kwargs.hidden": [3]}}, "do not fit the network"),
        (
            {
                "overrides": {"env.wrappers": [lambda env: setattr(env, "render", lambda: None) or env]},
                "video": "a.gif",
            },
            "render_mode",
        ),
        ({"episodes": 0}, "at least 1"),
        ({"seed": None}, "not 10 and None"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(run, arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(ConfigError, match=message):
        evaluate(**{"run_dir": run, **arguments})
    assert list(Path().iterdir()) == []


def test_other_bounds_are_taken_for_observations_but_not_for_actions():
    wide, narrow = gymnasium.spaces.Box(0, 10, (1,)), gymnasium.spaces.Box(0, 5, (1,))
    run_dir = run_toy(lambda: Toy(action_space=wide), 50)["run_dir"]
    assert evaluate(run_dir, {"env.id": lambda: Toy(action_space=wide, observation_space=narrow)})["return_mean"] == 3
    with pytest.raises(ConfigError, match="the environment's spaces are"):
        evaluate(run_dir, {"env.id": lambda: Toy(action_space=narrow)})


def test_a_registered_environment_that_cannot_draw_is_told_so(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Dark-v0", gymnasium.envs.registration.EnvSpec("Dark-v0", lambda: Toy()))
    with pytest.raises(ConfigError, match=r"^a video needs render"):
        evaluate(run_toy("Dark-v0", 50)["run_dir"], video="a.gif")


def test_a_fault_in_play_names_the_step(run):
    def jam(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 1 / 0)

    with pytest.raises(RunError, match=r"(?s)environment 8 failed in step at its step 1.*ZeroDivisionError"):
        evaluate(run, {"env.wrappers": [jam]})


def test_a_damaged_or_newer_checkpoint_or_an_unknown_policy_is_named(run):
    tensors, facts = checkpoint(run)
    safetensors.torch.save_file(tensors, "newer", {"format": "99", "run": json.dumps(facts)})
    Path("half").write_bytes(Path("newer").read_bytes()[:5000])
    for arguments, message in [(["newer"], "has format 99"), (["half"], "is damaged"), ([run, "defualt"], "'default'")]:
        with pytest.raises(ConfigError, match=message):
            load_policy(*arguments)


def test_an_environment_that_has_moved_is_asked_for():
    Path("before.py").write_text("from toys import Toy\n")
    run_dir = run_toy("before.py:Toy", 20)["run_dir"]
    Path("before.py").rename("after.py")
    with pytest.raises(ConfigError, match=r"(?s)no file .*before\.py.*If it has moved, add env\.id="):
        evaluate(run_dir)
    assert evaluate(run_dir, {"env.id": "after.py:Toy"}, episodes=1)["returns"] == [3]


def test_an_environment_that_raises_now_and_then_plays_all_its_episodes_and_no_two_alike(caplog):
    class Tally(Faulty):  # It ignores its seed, and its return spells its actions.
        def pay(self, action):
            return super().pay(action) * action * 2**self.t

    run_dir = run_toy(Tally, 4, {"env.count": 1, "simulators.processes": 1}, fault="raise", at=-1)["run_dir"]
    found = evaluate(run_dir, {"env.id": Tally, "env.kwargs.at": 35}, episodes=6)
    assert (found["lengths"], len(set(found["returns"]))) == ([10] * 6, 6)
    assert caplog.text.count("is restarted") == 3


def test_a_run_whose_simulators_crashed_is_scored_in_a_child():
    class Mortal(Toy):
        def pay(self, action):
            if Path("doomed").exists():
                Path("doomed").unlink()
                os._exit(7)
            return 1.0

    Path("doomed").touch()
    trained = run_toy(Mortal, 64, {"simulators.processes": 1})
    Path("doomed").touch()
    found = evaluate(trained["run_dir"], {"env.id": Mortal}, episodes=1)
    assert (trained["restarts"], Path("doomed").exists(), found["lengths"]) == (1, False, [3])


def test_a_native_crash_shows_where_it_was():
    ended = command("eval", run_toy("Faulty", 20, fault="abort", at=-1)["run_dir"], "env.kwargs.at=2")
    assert (ended.returncode < 0, "in misbehave" in ended.stderr) == (True, True)
