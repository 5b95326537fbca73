"""`MultiprocessingEnv` beside Gymnasium's vector environments, on many cheap environments."""

import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from simulators import MultiprocessingEnv

ENVIRONMENTS = 64
OURS, PEER = "MultiprocessingEnv", "AsyncVectorEnv"


def make() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1")


def steps_per_second(env: VectorEnv, seconds: float) -> float:
    actions = np.random.default_rng(0).integers(2, size=(1000, ENVIRONMENTS))
    began, steps = time.monotonic(), 0
    while time.monotonic() - began < seconds:
        env.step(actions[steps % len(actions)])
        steps += 1
    return steps * ENVIRONMENTS / (time.monotonic() - began)


def compare(rounds: int, seconds: float) -> dict:
    """Measure each in turn, `rounds` times. The peer gets whichever of its settings is faster."""
    mode, makers = {"autoreset_mode": AutoresetMode.SAME_STEP}, [make] * ENVIRONMENTS
    rates = defaultdict(list)
    with ExitStack() as resources:
        envs = {
            (PEER, "shared"): AsyncVectorEnv(makers, shared_memory=True, copy=False, **mode),
            (PEER, "piped"): AsyncVectorEnv(makers, shared_memory=False, copy=False, **mode),
            ("SyncVectorEnv", ""): SyncVectorEnv(makers, copy=False, **mode),
            (OURS, ""): MultiprocessingEnv("CartPole-v1", ENVIRONMENTS, **mode),
        }
        for env in envs.values():
            resources.enter_context(closing(env)).reset(seed=0)
            steps_per_second(env, seconds / 4)
        for _ in range(rounds):
            for key, env in envs.items():
                rates[key].append(steps_per_second(env, seconds))
    best = {name: values for (name, _), values in sorted(rates.items(), key=lambda item: statistics.median(item[1]))}
    medians = {name: statistics.median(values) for name, values in best.items()}
    return {"steps_per_second": best, "medians": medians, "ratio_to_peer": medians[OURS] / medians[PEER]}
