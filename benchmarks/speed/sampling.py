"""Sampling with no learning."""

import sys
from collections.abc import Iterator
from functools import partial

from simmaster.launch.limits import usable_cores

from speed import peers
from speed.limit import measure_limit
from speed.peers import ENVPOOL, GYMNASIUM, SB3
from speed.tables import LIMIT, OURS, Contender, Sample, Table, interleave
from speed.watching import running
from speed.work import CARTPOLE, PONG, Work

_MOST_ENVIRONMENTS = {"Pong": 64, "CartPole": 256}  # For each core. A peer takes fewer if that suits it.
_MARKS = {"Pong": {ENVPOOL.name: 0.9, GYMNASIUM.name: 2}, "CartPole": {ENVPOOL.name: None, GYMNASIUM.name: 5}}


def sampling(options) -> Iterator[Table]:
    """Random actions, beside AsyncVectorEnv and EnvPool."""
    options = options.shortened(3)
    for work in (PONG, CARTPOLE):
        work = work.but({"env.count": _MOST_ENVIRONMENTS[work.game] * usable_cores()})
        job = {key: work.job[key] for key in ("game", "environments")}
        contenders = {OURS: _ours(work, options.seconds), **peers.enter(options, job, ENVPOOL, GYMNASIUM)}
        table = interleave(f"Sampling {work.game} with random actions", contenders, options.rounds)
        for peer, mark in _MARKS[work.game].items():
            table.compare(OURS, peer, at_least=mark)
        yield table


def acting(options) -> Iterator[Table]:
    """Pong played by the Nature CNN on the CPU, beside Stable-Baselines3 and the limit."""
    options, work = options.shortened(2), PONG.but({"env.count": 32 * usable_cores()})
    job = work.job | {"epochs": 0, "device": "cpu"}
    contenders = {OURS: _ours(work, options.seconds, with_policy=True), **peers.enter(options, job, SB3)}
    contenders[LIMIT] = Contender(partial(measure_limit, job))
    table = interleave("Sampling Pong with the policy", contenders, options.rounds)
    table.compare(OURS, SB3.name)
    table.compare(OURS, LIMIT)
    yield table


def capacity(options) -> Iterator[Table]:
    """What one master can read, store and answer, with the network left out."""
    cases = {"Pong": (PONG, 16), "CartPole": (CARTPOLE, 16), "CartPole, large groups": (CARTPOLE, 256)}
    contenders = {name: Contender(partial(master_capacity, *case, options.seconds / 3)) for name, case in cases.items()}
    yield interleave("One master's capacity", contenders, options.rounds, "rows a second of its CPU time")


def _ours(work: Work, seconds: float, with_policy: bool = False) -> Contender:
    """No core is kept for a learner."""
    count = work.job["environments"]
    job = {"environments": count, "processes": min(count, usable_cores())}
    return Contender(partial(_sample, work, seconds, with_policy=with_policy, **job), peers.describe(job))


def _sample(work: Work, seconds: float, **job: object) -> Sample:
    job = {"config": work.config, "with_policy": False, "stores": False, "keys": None} | job
    with running(sys.executable, "sample_simmaster.py", job) as run:
        sample = run.steady_rate(seconds)
    sample.details["master_cores"] = run.slope("master_seconds")
    if job["keys"]:
        sample.details["bytes_a_step"] = run.slope("loopback_bytes") / sample.value
    return sample


def master_capacity(work: Work, group: int, seconds: float, keys: str | None = None) -> Sample:
    """Rows for each second of the master's CPU time. With `keys` they come over TCP."""
    sample = _sample(work, seconds, environments=2 * group, processes=1, stores=True, keys=keys)
    master, everyone = sample.details["master_cores"], sample.details["busy_cores"]
    rows = sample.value / master
    details = {"rows_a_message": group, "messages_a_second": rows / group, "simulator_cores": everyone / master - 1}
    return Sample(rows, details=details | ({"bytes_a_step": sample.details["bytes_a_step"]} if keys else {}))
