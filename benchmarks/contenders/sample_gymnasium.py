"""Gymnasium's `AsyncVectorEnv` with random actions, and for Atari its standard wrappers."""

from functools import partial

import ale_py
import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from progress import read_job, report_for_ever


def make(name: str) -> gymnasium.Env:
    if name != "Pong":
        return gymnasium.make(f"{name}-v1")
    gymnasium.register_envs(ale_py)
    return FrameStackObservation(AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4", obs_type="grayscale")), 4)


def step() -> int:
    envs.step(rng.integers(envs.single_action_space.n, size=job.environments))
    return job.environments


if __name__ == "__main__":
    job, rng = read_job(), np.random.default_rng(0)
    makers = [partial(make, job.game)] * job.environments
    envs = gymnasium.vector.AsyncVectorEnv(makers, shared_memory=job.shared_memory, copy=False)
    envs.reset(seed=0)
    report_for_ever(step)
