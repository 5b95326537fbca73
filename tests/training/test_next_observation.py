"""A loss that asks for each step's next observation gets the true one, also where an episode ends."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from support import run_toy
from toys import Toy, toy

from simmaster import PPO
from simmaster.tools.check import check


class Foresighted(PPO):
    needs_next_observation = True

    def loss(self, policy, batch):
        assert torch.equal(batch.next_observation, batch.observation + 1)
        return super().loss(policy, batch)


def vector(mode):
    return lambda num_envs, **keys: gymnasium.vector.SyncVectorEnv(
        [lambda: Toy(**keys)] * num_envs, autoreset_mode=mode
    )


@pytest.mark.parametrize("time_limit", [False, True])
@pytest.mark.parametrize(
    "env", ["Toy", *map(vector, AutoresetMode)], ids=["plain", *(each.name for each in AutoresetMode)]
)
def test_it_is_the_true_one_at_every_kind_of_ending(learned, env, time_limit):
    run_toy(env, 500, {"algorithm.name": Foresighted, "algorithm.segment_steps": 4}, time_limit=time_limit)
    ends = np.concatenate([batch.next_observation[""][batch.terminated | batch.truncated] for batch in learned])
    assert (len(ends) > 100, np.unique(ends).tolist()) == (True, [3])


def test_it_is_nested_as_observations_are_and_is_not_the_next_games_first(learned):
    class Nested(PPO):
        needs_next_observation = True

        def loss(self, policy, batch):
            assert torch.equal(batch.next_observation["turn"], batch.observation["turn"] + 1)
            return super().loss(policy, batch)

    run_toy("Cue", 300, {"algorithm.name": Nested, "policy.recurrent": "gru", "algorithm.segment_steps": 5})
    assert learned[0].next_observation["/turn"].max() == 2


@pytest.mark.slow
def test_an_atari_games_is_its_last_stack_of_frames(learned):
    class Asking(PPO):
        needs_next_observation = True

    settings = {"algorithm.name": Asking, "env.count": 2, "env.atari.noop_max": 0, "algorithm.epochs": 1}
    run_toy("ALE/Pong-v5", 100, settings, max_num_frames_per_episode=80)
    assert any(batch.truncated.any() for batch in learned)
    for batch in learned:
        np.testing.assert_array_equal(batch.next_observation[""][..., :-1], batch.observation[""][..., 1:])


@pytest.mark.slow
def test_it_is_kept_and_counted_only_if_asked_for(learned):
    run_toy("Toy", 128)
    assert learned[0].next_observation is None

    class Asking(PPO):
        needs_next_observation = True

        def loss(self, policy, batch):
            assert batch.next_observation.shape == batch.observation.shape
            return super().loss(policy, batch)

    env = {"id": toy("Pictures"), "kwargs": {"shape": [32, 32, 3]}}
    plain, asking = (check({"env": env, "algorithm.name": name}, {}) for name in ("ppo", Asking))
    assert asking["memory_bytes"]["steps"] == pytest.approx(2 * plain["memory_bytes"]["steps"], rel=0.05)
