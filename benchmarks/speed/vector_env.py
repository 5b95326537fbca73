"""`MultiprocessingEnv` beside Gymnasium's vector environments, on many cheap environments."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from simulators import MultiprocessingEnv

from speed.tables import Contender, Sample, Table, interleave

ENVIRONMENTS = 64
OURS, SHARED, PIPED = "MultiprocessingEnv", "AsyncVectorEnv, shared", "AsyncVectorEnv, piped"


def make() -> gymnasium.Env:
    return gymnasium.make("CartPole-v1")


def steps_per_second(env: VectorEnv, seconds: float) -> Sample:
    actions = np.random.default_rng(0).integers(2, size=(1000, ENVIRONMENTS))
    began, steps = time.monotonic(), 0
    while time.monotonic() - began < seconds:
        env.step(actions[steps % len(actions)])
        steps += 1
    return Sample(steps * ENVIRONMENTS / (time.monotonic() - began))


def vector(options) -> Iterator[Table]:
    """MultiprocessingEnv, beside Gymnasium's vector environments."""
    mode, makers = {"autoreset_mode": AutoresetMode.SAME_STEP}, [make] * ENVIRONMENTS
    seconds = options.seconds / 15
    with ExitStack() as resources:
        envs = {
            OURS: MultiprocessingEnv("CartPole-v1", ENVIRONMENTS, **mode),
            SHARED: AsyncVectorEnv(makers, shared_memory=True, copy=False, **mode),
            PIPED: AsyncVectorEnv(makers, shared_memory=False, copy=False, **mode),
            "SyncVectorEnv": SyncVectorEnv(makers, copy=False, **mode),
        }
        for env in envs.values():
            resources.enter_context(closing(env)).reset(seed=0)
            steps_per_second(env, seconds / 4)
        contenders = {name: Contender(partial(steps_per_second, env, seconds)) for name, env in envs.items()}
        table = interleave(f"A vector of {ENVIRONMENTS} CartPoles", contenders, 2 * options.rounds + 1)
    table.compare(OURS, SHARED, PIPED, at_least=3)
    yield table
