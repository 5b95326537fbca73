"""Time an environment's step and a matrix product with no framework, while every core does the same."""

import itertools
import multiprocessing
import statistics
import time

import ale_py  # noqa: F401 (registers the games)
import gymnasium
import numpy as np
from progress import read_job, report

SIDE = 256  # Large enough for BLAS to reach its full rate, and small enough for the cache.


def step_seconds(job) -> float:
    """Return the time of a step with no wrappers. Resets are left out, since a good policy needs few."""
    env = gymnasium.make(job.env_id, **{"obs_type": "ram"} if job.env_id.startswith("ALE/") else {}).unwrapped
    actions = itertools.cycle([env.action_space.sample() for _ in range(1000)])
    spent, steps = 0.0, 0
    while spent < job.seconds:
        env.reset()
        began, over = time.monotonic(), False
        while not over and time.monotonic() - began < job.seconds:
            over = env.step(next(actions))[2]
            steps += 1
        spent += time.monotonic() - began
    return spent / steps


def flops(job) -> float:
    """Return the floating-point operations a second of a product in fp32."""
    left, right, product = np.random.default_rng(0).random((3, SIDE, SIDE), np.float32)
    began, products = time.monotonic(), 0
    while time.monotonic() - began < job.seconds:
        np.matmul(left, right, out=product)
        products += 1
    return 2 * SIDE**3 * products / (time.monotonic() - began)


if __name__ == "__main__":
    job = read_job()
    with multiprocessing.get_context("fork").Pool(job.cores) as pool:
        parts = {part.__name__: statistics.fmean(pool.map(part, [job] * job.cores)) for part in (step_seconds, flops)}
    report(0, **parts)
