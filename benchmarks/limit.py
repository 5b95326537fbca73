"""The limit: the speed of a framework with our emulator, predictor and learner, and no other cost.

Each part is timed on one thread, while every core runs that same part.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from work import CONFIG

from simmaster.config.loading import load_config
from simmaster.launch.allocator import freed_memory_kept
from simmaster.simulators.environments import Context
from simmaster.simulators.recipes import open_recipe
from simmaster.wire.paths import ROOT

GROUP = 16


class Parts(NamedTuple):
    """Seconds of one core for one step."""

    emulation: float
    inference: float
    training: float
    """For one epoch."""

    def steps_per_second(self, cores: int, epochs: int) -> float:
        return cores / (self.emulation + self.inference + epochs * self.training)


def measure_parts(cores: int, seconds: float) -> Parts:
    """Time each part for `seconds`."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(cores, mp_context=context) as pool:
        together = manager.Barrier(cores, timeout=300)
        results = list(pool.map(_time_parts, [together] * cores, [seconds] * cores))
    return Parts(*(statistics.fmean(times) for times in zip(*results, strict=True)))


def _time_parts(together, seconds: float) -> Parts:
    from simmaster.learn.learner import Learner
    from simmaster.learn.ppo import PPO
    from simmaster.learn.threads import prepare_thread
    from simmaster.master.memory import SegmentMemory
    from simmaster.master.predictor import Predictor
    from simmaster.policy.policy import Policy
    from simmaster.training.setup import resolve_for_spaces

    def per_row(work: Callable[[], object], rows: int) -> float:
        work()
        together.wait()
        began, calls = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            work()
            calls += 1
        return (time.monotonic() - began) / (calls * rows)

    prepare_thread()
    rng = np.random.default_rng(0)
    config = load_config(CONFIG, {"algorithm.epochs": 1})
    with freed_memory_kept(), open_recipe(config.env) as recipe:
        games = recipe([Context(n, n, "train") for n in range(GROUP)], lambda: None)
        config = resolve_for_spaces(config, games.spaces)
        policy = Policy(games.spaces, config.policy)
        predictor, learner = Predictor(policy, rng), Learner(policy, PPO(config.algorithm), rng)

        # One real batch to train on.
        batch = config.algorithm.batch_size
        memory, clients = SegmentMemory(batch // GROUP, 2 * GROUP), np.arange(GROUP)
        state, nobody, outcome = np.zeros((GROUP, 0), np.float32), np.zeros(GROUP, bool), games.reset()
        while memory.closed_rows < batch:
            reply, action, log_prob, value, _, version = predictor.predict(outcome.observation, state, None)
            seen = {"observation": outcome.observation, "first": nobody, "action_mask": None, "state": state}
            memory.record_actions(clients, **seen, action=action, log_prob=log_prob, value=value, version=version)
            outcome = games.step(reply)
            memory.record_outcomes(
                clients, reward=outcome.reward, terminated=nobody, truncated=nobody, final_value=value
            )
        segments = memory.take(batch)

        return Parts(
            emulation=per_row(lambda: games.step({ROOT: rng.integers(games.spaces.action.n, size=GROUP)}), GROUP),
            inference=per_row(lambda: predictor.predict(outcome.observation, state, None), GROUP),
            training=per_row(lambda: learner.update(segments), batch),
        )
