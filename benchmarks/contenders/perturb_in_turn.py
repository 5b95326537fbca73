"""Playing one perturbation at a time: through simmaster's own policy, or through the least that torch allows."""

import gymnasium
import numpy as np
import torch
from progress import read_job, report_for_ever
from torch import nn

from simmaster.config.schema import PolicyConfig
from simmaster.policy.actor_critic import ActorCritic
from simmaster.spaces.description import Spaces
from simmaster.spaces.leaves import ROOT


def same_policy():
    """What a worker does for each step: normalise, run the actor, sample, and note the entropy."""
    policy, state = ActorCritic(Spaces(env.observation_space, env.action_space), PolicyConfig()), torch.zeros(1, 0)

    def act(observation):
        features, _ = policy.actor(policy.inputs({ROOT: torch.from_numpy(observation[None])}), state)
        action, _ = policy.sample_by_path(features, None, torch.from_numpy(policy.action_layout.noise(rng, 1)))
        policy.score_by_path(features, None, action)
        return int(action[ROOT])

    return [*policy.actor.parameters(), *policy.heads.parameters()], act


def bare():
    """With no normalisation and no entropy."""
    network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    return list(network.parameters()), lambda seen: (
        network(torch.from_numpy(seen)).numpy() + rng.gumbel(size=2)
    ).argmax()


@torch.inference_mode()
def play():
    nn.utils.vector_to_parameters(theta + 0.02 * torch.from_numpy(rng.standard_normal(len(theta), np.float32)), weights)
    (observation, _), steps, over = env.reset(), 0, False
    while not over:
        observation, _, terminated, truncated, _ = env.step(act(observation))
        steps, over = steps + 1, terminated or truncated
    return steps


if __name__ == "__main__":
    torch.set_num_threads(1)
    env, rng = gymnasium.make("CartPole-v1", disable_env_checker=True), np.random.default_rng(0)
    with torch.inference_mode():
        weights, act = bare() if read_job().bare else same_policy()
        theta = nn.utils.parameters_to_vector(weights)
    report_for_ever(play)
