"""Recording a policy's episodes as a Minari dataset, and cloning one before RL."""

import json
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from support import checkpoint, command, lines, run_toy
from toys import Toy, toy

from simmaster import ConfigError, evaluate, load_policy, make_policy, train
from simmaster.tools.check import check

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning:minari")


@pytest.fixture(autouse=True)
def datasets_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def dataset(observation_space, action_space, episodes, name="mine/expert-v0"):
    """Write (observations, actions) pairs with Minari's own function."""
    buffers = []
    for seen, actions in episodes:
        ends = [False] * (len(actions) - 1) + [True]
        fields = {"rewards": [0.0] * len(actions), "terminations": ends, "truncations": [False] * len(actions)}
        buffers.append(EpisodeBuffer(observations=seen, actions=actions, **fields))
    minari.create_dataset_from_buffers(name, buffers, observation_space=observation_space, action_space=action_space)
    return name


def cloned(env, name, epochs=30, steps=0, **settings):
    keys = {"demonstrations": {"dataset": name, "clone_epochs": epochs, "clone_lr": 0.01}, "run.dir": "out"}
    run_toy(env, steps, keys | settings)
    return load_policy("out")


def next_step_vector(num_envs):
    return gymnasium.vector.SyncVectorEnv([lambda: Toy(time_limit=True)] * num_envs)


@pytest.mark.parametrize("env", [toy("Toy"), next_step_vector], ids=["terminated", "truncated, in a vector"])
def test_a_recording_has_each_whole_episode_with_its_last_observation(env):
    make_policy(Toy.observation_space, Toy.action_space).save("policy.safetensors")
    result = evaluate("policy.safetensors", {"env.id": env}, episodes=37, record="toys/random-v0")
    episodes = list(minari.load_dataset("toys/random-v0"))
    assert (len(episodes), Path(result["dataset"])) == (37, Path("minari/toys/random-v0").absolute())
    assert list(minari.list_local_datasets()) == ["toys/random-v0"]
    for episode in episodes:
        assert (episode.observations.ravel().tolist(), episode.rewards.tolist()) == ([0, 1, 2, 3], [1, 1, 1])
        endings = [episode.terminations.tolist(), episode.truncations.tolist()]
        assert endings[:: 1 if isinstance(env, str) else -1] == [[False, False, True], [False] * 3]


@pytest.mark.slow
def test_nested_spaces_and_pictures_are_recorded_exactly_and_cloned():
    run_toy("Mixed", 30_000, {"run.dir": "expert", "run.stop_at_return": 2.7})
    scores = evaluate("expert", episodes=200, greedy=True, record="my demos")["returns"]
    episodes = list(minari.MinariDataset("my demos/data"))
    assert sorted(episode.rewards.sum() for episode in episodes) == pytest.approx(sorted(scores))
    assert {value for episode in episodes for value in np.unique(episode.observations["eye"])} == {0, 200}
    cloned("Mixed", "my demos", 40, **{"demonstrations.clone_lr": 2e-3})
    assert evaluate("out", greedy=True)["return_mean"] > 2.7


def test_a_game_with_lives_is_one_episode_with_its_raw_rewards():
    run_toy("Lives", 100, {"env.atari": {"life_loss": True, "clip_rewards": True}, "run.dir": "out"})
    result = evaluate("out", episodes=2, record="lives")
    episodes = list(minari.MinariDataset("lives/data"))
    assert [(each.rewards.sum(), len(each)) for each in episodes] == [
        *zip(result["returns"], result["lengths"], strict=True)
    ]
    assert abs(episodes[0].rewards).max() > 1


def test_recording_overwrites_nothing_and_a_failure_leaves_nothing():
    run_toy("Toy", 20, {"run.dir": "out"})
    with pytest.raises(ConfigError, match="exists already"):
        evaluate("out", record="out")

    class Broken(Toy):
        def pay(self, action):
            raise OSError

    with pytest.raises(Exception, match="OSError"):
        evaluate("out", {"env.id": Broken}, record="demos")
    assert evaluate("out", record="demos")["dataset"] == str(Path("demos").absolute())


@pytest.mark.slow
def test_a_recurrent_policy_clones_what_must_be_remembered():
    cues = np.random.default_rng(0).integers(2, size=100)
    episodes = [({"cue": np.float32([[2 * cue - 1], [0], [0]]), "turn": np.arange(3)}, np.full(2, cue)) for cue in cues]
    from toys import Cue

    name = dataset(Cue.observation_space, Cue.action_space, episodes)
    cloned("Cue", name, **{"policy.recurrent": "gru", "algorithm.segment_steps": 3})  # Segments begin in mid-episode.
    assert evaluate("out", episodes=30)["return_mean"] > 1.9


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["gaussian", "squashed_gaussian", "beta"])
def test_actions_at_their_bounds_are_cloned_and_rl_then_takes_small_steps(frequent_reports, distribution):
    actions = spaces.Box(10, 30, (1,))
    episodes = [(np.float64([[0], [1], [2], [3]]), np.float32([[10], [30], [25]]))] * 500
    name = dataset(spaces.Box(-9, 9, (1,), np.float64), actions, episodes)
    env = type("Steering", (Toy,), {"action_space": actions})
    settings = {"policy.distribution": distribution}
    before = cloned(env, name, 100, **settings)
    np.testing.assert_allclose(before.act_batch([[0], [1], [2]], greedy=True).ravel(), [10, 30, 25], atol=2)
    assert before.act_batch([[2]] * 100).std() > 0.1

    run_toy(env, 128, settings | {"run.dir": "out"})  # It is resumed without its demonstrations.
    after = load_policy("out")
    assert lines("out", "metrics")[0]["lr"] == pytest.approx(1e-5)
    change = {key: abs(each - before.get_weights()[key]).max() for key, each in after.get_weights().items()}
    assert change["actor.encoder.mlp.2.weight"] < 1e-4 < 1e-3 < change["critic.encoder.mlp.2.weight"]
    assert change["inputs.0.normalizer.shift"] == change["inputs.0.normalizer.scale"] == 0


@pytest.mark.slow
def test_the_command_shows_progress_and_evaluates_and_keeps_the_clone():
    name = dataset(Toy.observation_space, Toy.action_space, [(np.float32([[0], [1], [2], [3]]), np.array([1, 0, 1]))])
    keys = [f"env.id={toy('Toy')}", f"demonstrations.dataset={name}", "simulators.processes=0", "eval={}"]
    result = command("train", *keys, "run.steps=2000", "run.dir=out")
    assert (result.returncode, result.stderr) == (0, "simmaster: the demonstrations have 3 steps, in 1 episode.\n")
    assert "Cloning  epoch 200 of 200 (100%)  log-probability -" in result.stdout
    assert lines("out", "eval")[0]["steps"] == checkpoint("out", "kept-000000000000.safetensors")[1]["steps"] == 0


SEEN, ACTED = np.zeros((3, 1), np.float32), np.zeros(2, np.int64)
MASKED = spaces.Dict(action_mask=spaces.MultiBinary(2))


@pytest.mark.parametrize(
    ("observations", "actions", "episode", "message"),
    [
        (
            spaces.Box(0, 1, (2,)),
            None,
            (np.zeros((3, 2)), ACTED),
            r"its observation is Box.*\(2,\).*environment's is Box",
        ),
        (
            None,
            spaces.Discrete(3),
            (SEEN, ACTED),
            r"its action is Discrete\(3\), but the environment's is Discrete\(2\)",
        ),
        (spaces.Dict(x=Toy.observation_space), None, ({"x": SEEN}, ACTED), "its observations are Dict"),
        (None, None, (SEEN * np.nan, ACTED), r"in episode 0 the observation\[0\] is not finite"),
        (None, None, (SEEN, ACTED + 2), "in episode 0 the action is outside Discrete"),
        (None, None, (SEEN[:2], ACTED), r"in episode 0 the observation has shape \(2, 1\)"),
        (MASKED, None, ({"action_mask": np.int8([[1, 1], [0, 1], [1, 1]])}, ACTED), "of step 1 is one that its mask"),
    ],
)
def test_a_dataset_that_does_not_fit_says_what_differs(observations, actions, episode, message):
    name = dataset(observations or Toy.observation_space, actions or Toy.action_space, [episode])
    masked = type("Masked", (Toy,), {"observation_space": MASKED, "observe": lambda self: {"action_mask": [1, 1]}})
    with pytest.raises(ConfigError, match=f"^demonstrations.dataset: .*{message}"):
        cloned(masked if observations is MASKED else "Toy", name)
    assert not Path("out/config.yaml").exists()


def test_a_dataset_that_is_missing_damaged_or_would_run_code_is_named():
    name, folder = dataset(Toy.observation_space, Toy.action_space, [(SEEN, ACTED)]), Path("minari/mine/expert-v0/data")
    with pytest.raises(ConfigError, match=r"no such id in .*Did you mean 'mine/expert-v0'"):
        check({"env.id": toy("Toy"), "demonstrations.dataset": "mine/exprt-v0"}, {})
    (folder / "main_data.hdf5").write_bytes((folder / "main_data.hdf5").read_bytes()[:999])
    with pytest.raises(ConfigError, match=r"Minari cannot read .*expert-v0"):
        cloned("Toy", name)
    facts = json.loads((folder / "metadata.json").read_text())
    del facts["action_space"]
    (folder / "metadata.json").write_text(json.dumps(facts))
    with pytest.raises(ConfigError, match="it records no spaces"):
        cloned("Toy", name)


@pytest.mark.slow
def test_a_cartpole_clone_scores_400_before_any_step_and_ppo_goes_on_without_a_collapse():
    repeatable = {"run.deterministic": True, "simulators.processes": 0}
    train("cartpole.yaml", repeatable | {"run.dir": "expert", "run.stop_at_return": 475})
    assert command("eval", "expert", "--episodes", 20, "--record", "demos").returncode == 0
    train({"env.id": "CartPole-v1", "demonstrations.dataset": "demos", "run.steps": 1e5, "run.dir": "out"}, repeatable)
    assert evaluate("out/checkpoints/kept-000000000000.safetensors", episodes=32)["return_mean"] >= 400
    returns = [episode["return"] for episode in lines("out", "episodes")]
    assert np.convolve(returns, np.ones(32) / 32, "valid").min() >= 400


def test_a_clone_may_have_a_frozen_critic_but_a_run_that_has_begun_cannot_clone():
    actions = spaces.Box(-1, 1, (1,))
    env, name = (
        type("Steering", (Toy,), {"action_space": actions}),
        dataset(Toy.observation_space, actions, [(SEEN, SEEN[1:])]),
    )
    assert (
        cloned(env, name, 1, 128, **{"policy.freeze": ["critic", "value_head"]}).get_weights()["value_head.bias"] == 0
    )
    run_toy(env, 128, {"run.dir": "begun"})
    with pytest.raises(ConfigError, match="cloned only when a run begins"):
        cloned(env, name, 1, 256, **{"run.dir": "begun"})
