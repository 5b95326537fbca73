"""Simulators on the far side of TCP, with keys."""

import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from simmaster.launch.limits import usable_cores
from simmaster.rundir.address_file import read_masters
from simmaster.wire.keys import keygen

from speed import ours
from speed.sampling import master_capacity
from speed.tables import Contender, Sample, Table, interleave
from speed.watching import Failed, running
from speed.work import CARTPOLE, PONG, RECIPE

_DELAY_SECONDS, _GROUP, _GROUPS = 0.02, 16, (2, 4, 8)
_START_SECONDS = 120


def network(options) -> Iterator[Table]:
    """What a delay costs a remote host, and what a step costs the wire and the master."""
    with tempfile.TemporaryDirectory() as keys:
        keygen(keys)
        yield _with_delay(options, keys)
        cases = {"Pong, 84×84": (PONG, 16), "Pong, 42×42": (RECIPE, 16), "CartPole": (CARTPOLE, 16)}
        cases |= {"CartPole, large groups": (CARTPOLE, 256)}
        contenders = {name: Contender(partial(_cost, *case, options.seconds / 3, keys)) for name, case in cases.items()}
        yield interleave("A step over TCP with keys", contenders, options.rounds, "µs of the master's CPU time")


def _with_delay(options, keys: str) -> Table:
    def contenders(label: str, delay: float) -> dict[str, Contender]:
        return {
            f"{label}, {n} groups": Contender(partial(_remote_throughput, options, keys, n, delay)) for n in _GROUPS
        }

    direct, delayed = contenders("no delay", 0), contenders(f"{1000 * _DELAY_SECONDS:g} ms each way", _DELAY_SECONDS)
    table = interleave("Training atari.yaml for 1 epoch, from a remote host", direct | delayed, options.rounds)
    for name in delayed:
        table.compare(name, *direct, at_least=0.8 if name == list(delayed)[-1] else None)
    return table


def _remote_throughput(options, keys: str, groups: int, delay: float) -> Sample:
    """The batch is the same whatever the number of groups."""
    processes = max(1, usable_cores() - 1)
    settings = {"simulators": {"launcher": "none", "listen": "tcp://127.0.0.1:0", "keys": keys}}
    settings |= {"algorithm.epochs": 1, "algorithm.batch_size": 1024, "run.device": options.device}
    settings |= {"algorithm.segment_steps": max(1, 1024 // (processes * groups * _GROUP))}
    with ours.training(RECIPE.config, settings) as run:
        deadline = time.monotonic() + _START_SECONDS
        while not (masters := read_masters(Path(run.folder, "run"))):
            if time.monotonic() > deadline:
                raise Failed(f"the master did not listen within {_START_SECONDS} s")
            time.sleep(0.1)
        flags = ["--keys", keys, "--processes", processes, "--groups", groups, "--group-size", _GROUP]
        with running(
            sys.executable, "remote_with_delay.py", {"address": masters[0].addresses[0], "delay": delay, "flags": flags}
        ):
            return Sample(run.steady_rate(options.seconds).value)


def _cost(work, group: int, seconds: float, keys: str) -> Sample:
    sample = master_capacity(work, group, seconds, keys)
    cores = sample.details["simulator_cores"]
    details = {"bytes_a_step": sample.details["bytes_a_step"], "simulator_µs": 1e6 * cores / sample.value}
    return Sample(1e6 / sample.value, details=details)
