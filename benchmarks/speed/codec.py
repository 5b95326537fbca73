"""Encoding and decoding one group's states."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from simmaster import dumps, loads
from simmaster.config.loading import load_config
from simmaster.envs.building import build_group
from simmaster.envs.from_config import open_experiment
from simmaster.launch.allocator import freed_memory_kept
from simmaster.spaces.leaves import ROOT

from speed.tables import OURS, Contender, Sample, Table, interleave
from speed.work import CARTPOLE, PONG, Work

_GROUP = 16
_CODECS = {
    OURS: (dumps, loads),
    "without LZ4": (partial(dumps, compress=False), loads),
    "pickle": (pickle.dumps, pickle.loads),
}


def codec(options) -> Iterator[Table]:
    """A message of 16 real states, there and back, beside pickle, which checks nothing."""
    for work in (PONG, CARTPOLE):
        measure = partial(_round_trips, _states(work), options.seconds / 30)
        contenders = {name: Contender(partial(measure, *pair)) for name, pair in _CODECS.items()}
        with freed_memory_kept():
            table = interleave(f"The codec on {work.game}", contenders, options.rounds)
        table.compare(OURS, "pickle")
        yield table


def _states(work: Work) -> dict:
    rng = np.random.default_rng(0)
    with (
        open_experiment(load_config(work.config)) as (_, experiment),
        closing(build_group(experiment, range(_GROUP), 0)) as group,
    ):
        group.reset()
        steps = [group.step({ROOT: rng.integers(group.spaces.action.n, size=_GROUP)}) for _ in range(40)]
        return {name: column for name, column in vars(steps[-1].rows).items() if len(column)}


def _round_trips(states: dict, seconds: float, encode: Callable, decode: Callable) -> Sample:
    decode(message := encode(states))
    began, trips = time.monotonic(), 0
    while time.monotonic() - began < seconds:
        decode(encode(states))
        trips += 1
    return Sample(trips * _GROUP / (time.monotonic() - began), details={"bytes_a_step": len(message) / _GROUP})
