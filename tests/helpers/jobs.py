"""Jobs for the trainer service."""

from collections import defaultdict

import gymnasium
import numpy as np
import torch

from simmaster import make_policy


def policy_for(env, **keys):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        policy = make_policy(env.observation_space, env.action_space, **keys)
    policy.reset(seed=0)
    return policy


def sample(env, policy, steps, seed=0):
    """Play `steps` steps, and return the rollouts as lists and the finished episodes' returns."""
    columns, returns, score, (observation, info) = defaultdict(list), [], 0, env.reset(seed=seed)
    for _ in range(steps):
        action, step = policy.sample(observation, info.get("action_mask"))
        step |= {"action_mask": info["action_mask"]} if "action_mask" in info else {}
        after, reward, terminated, truncated, info = env.step(action)
        step |= {"obs": observation, "new_obs": after, "rewards": reward}
        for name, value in (step | {"terminateds": terminated, "truncateds": truncated}).items():
            columns[name].append(value)
        observation, score = after, score + reward
        if terminated or truncated:
            returns, score, (observation, info) = [*returns, score], 0, env.reset()
    return dict(columns), returns


def make_job(env="CartPole-v1", steps=64, **settings):
    env = gymnasium.make(env) if isinstance(env, str) else env
    policy = policy_for(env)
    config = {"observation_space": env.observation_space, "action_space": env.action_space, "epochs": 2, **settings}
    rollouts = sample(env, policy, steps)[0]
    return {
        "uid": "u",
        "rollouts": rollouts,
        "weights": policy.get_weights(),
        "config": {"minibatch_size": 16} | config,
    }


def changed(job, part, **entries):
    """Return a job with these entries in one of its parts. An entry that is `...` is removed."""
    return {**job, part: {key: value for key, value in (job[part] | entries).items() if value is not ...}}


def same(weights, others):
    return weights.keys() == others.keys() and all(np.array_equal(weights[name], others[name]) for name in weights)
