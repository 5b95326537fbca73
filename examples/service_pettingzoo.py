"""Sample with a plain PettingZoo loop, and train two policies through the trainer service.

A speaker sees which landmark is the goal, but cannot move. A listener moves, but only hears the speaker.

    simmaster serve-trainer &
    python examples/service_pettingzoo.py
"""

import argparse
import statistics
import uuid
from collections import defaultdict

from mpe2 import simple_speaker_listener_v4

from simmaster import make_policy
from simmaster.service import ServiceError, train_external


def play(env, policies, samples):
    """Add one game's steps to each agent's columns, and give the mean of their returns."""
    observations, _ = env.reset()
    total = 0.0
    while env.agents:
        actions, steps = {}, {}
        for agent in env.agents:
            actions[agent], steps[agent] = policies[agent].sample(observations[agent])
        after, rewards, terminations, truncations, _ = env.step(actions)
        for agent, step in steps.items():  # It has `actions`, `action_logp` and `vf_preds` already.
            step |= {"obs": observations[agent], "new_obs": after[agent], "rewards": rewards[agent]}
            step |= {"terminateds": terminations[agent], "truncateds": truncations[agent]}
            for name, value in step.items():
                samples[agent][name].append(value)
        observations, total = after, total + statistics.fmean(rewards.values())
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="tcp://127.0.0.1:50001")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()

    env = simple_speaker_listener_v4.parallel_env()
    policies = {a: make_policy(env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
    config = {"address": options.address, "run_uid": uuid.uuid4().hex, "lr": 2e-3, "gamma": 0.9}
    for number in range(1, options.rounds + 1):
        samples = {agent: defaultdict(list) for agent in policies}
        score = statistics.fmean(play(env, policies, samples) for _ in range(40))
        info = train_external(policies, samples, config)
        entropies = ", ".join(f"{agent} {own['entropy']:.2f}" for agent, own in info.items())
        print(f"round {number}: return {score:.1f}, entropy of {entropies}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except ServiceError as error:
        raise SystemExit(error) from None
