"""The limit: the speed of a framework with our environments, predictor and learner, and no other cost.

Each part is timed on one thread, while every core runs that same part.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from simmaster.config.loading import load_config
from simmaster.envs.base import Context
from simmaster.envs.from_config import open_recipe
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.limits import usable_cores
from simmaster.spaces.leaves import ROOT

from speed.tables import Sample
from speed.work import Work

_OPENING_STEPS = 150


def measure_limit(work: Work, epochs: int, seconds: float) -> Sample:
    """Each part is timed for `seconds`. The details are microseconds of one core for one step."""
    context, cores = multiprocessing.get_context("spawn"), usable_cores()
    with context.Manager() as manager, ProcessPoolExecutor(cores, mp_context=context) as pool:
        together = manager.Barrier(cores, timeout=300)
        results = list(pool.map(partial(_time_parts, work, epochs, seconds), [together] * cores))
    parts = {name: 1e6 * statistics.fmean(result[name] for result in results) for name in results[0]}
    return Sample(1e6 * cores / sum(parts.values()), details=parts)


def _time_parts(work: Work, epochs: int, seconds: float, together) -> dict[str, float]:
    import torch

    from simmaster.learn.threads import prepare_thread
    from simmaster.policy.predictor import Predictor
    from simmaster.training.rollout_buffer import RolloutBuffer
    from simmaster.training.setup import build_learner, resolve_for_spaces

    def per_row(part: Callable[[], object], rows: int) -> float:
        part()
        together.wait()
        began, calls = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            part()
            calls += 1
        return (time.monotonic() - began) / (calls * rows)

    prepare_thread()
    rng = np.random.default_rng(0)
    config = load_config(work.config, work.overrides | {"algorithm.epochs": max(1, epochs)})
    group = config.env.count // 2
    with freed_memory_kept(), open_recipe(config.env) as recipe:
        games = recipe([Context(n, n, "train") for n in range(group)], lambda: None)
        config = resolve_for_spaces(config, games.spaces)
        learner = build_learner(config, games.spaces, torch.device("cpu"))
        predictor = Predictor(learner.policy, rng)

        def play_at_random():
            return games.step({ROOT: rng.integers(games.spaces.action.n, size=group)})

        # One real batch to train on, from games that have had time to differ.
        games.reset()
        for _ in range(_OPENING_STEPS):
            outcome = play_at_random()
        batch = config.algorithm.batch_size
        memory, clients = RolloutBuffer(batch // group, 2 * group), np.arange(group)
        state, nobody = np.zeros((group, 0), np.float32), np.zeros(group, bool)
        while memory.closed_rows < batch:
            reply, action, log_prob, value, _, version = predictor.predict(outcome.observation, state, None)
            seen = {"observation": outcome.observation, "first": nobody, "action_mask": None, "state": state}
            memory.record_actions(clients, **seen, action=action, log_prob=log_prob, value=value, version=version)
            outcome = games.step(reply)
            memory.record_outcomes(
                clients, reward=outcome.reward, terminated=nobody, truncated=nobody, final_value=value
            )
        segments = memory.take(batch)

        return {
            "emulation": per_row(play_at_random, group),
            "inference": per_row(lambda: predictor.predict(outcome.observation, state, None), group),
            "training": epochs and per_row(lambda: learner.update(segments), batch),
        }
