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
from simmaster.envs.from_config import open_builder
from simmaster.launch.allocator import freed_memory_kept
from simmaster.launch.limits import usable_cores
from simmaster.segments import ActionColumns, OutcomeColumns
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
    from simmaster.training.method import PolicySpec, resolve_for_spaces
    from simmaster.training.on_policy import OnPolicy
    from simmaster.training.rollout_buffer import RolloutBuffer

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
    with freed_memory_kept(), open_builder(config.env) as builder:
        games = builder([Context(n, n, "train") for n in range(group)], lambda: None)
        config = resolve_for_spaces(config, games.spaces)
        learner = OnPolicy().build_learner(PolicySpec(config, games.spaces), torch.device("cpu"), None).learner
        predictor = Predictor(learner.policy, rng)

        def play_at_random():
            return games.step({ROOT: rng.integers(games.spaces.action.n, size=group)})

        # One real batch to train on, from games that have had time to differ.
        games.reset()
        for _ in range(_OPENING_STEPS):
            outcome = play_at_random()
        batch = config.algorithm.batch_size
        buffer, clients = RolloutBuffer(batch // group, 2 * group), np.arange(group)
        state, nobody = np.zeros((group, 0), np.float32), np.zeros(group, bool)
        while buffer.closed_rows < batch:
            reply, action, log_prob, value, _ = predictor.predict(outcome.observation, state, None)
            columns = ActionColumns(outcome.observation, nobody, None, action, log_prob, value, np.zeros(group, int))
            buffer.record_actions(clients, columns, state)
            outcome = games.step(reply)
            buffer.record_outcomes(clients, OutcomeColumns(np.float32(outcome.reward), nobody, nobody, {}, value))
        segments = buffer.take(batch)

        return {
            "emulation": per_row(play_at_random, group),
            "inference": per_row(lambda: predictor.predict(outcome.observation, state, None), group),
            "training": epochs and per_row(lambda: learner.update(segments), batch),
        }
