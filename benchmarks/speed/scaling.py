"""More clients, and a slow one."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from speed import ours
from speed.tables import Contender, Ratio, Sample, Table, interleave
from speed.watching import SCRIPTS, Failed
from speed.work import CARTPOLE

_CLIENTS, _GROUP = (32, 128, 512, 2048), 16
_ENV = f"{SCRIPTS / 'environments.py'}:Instant"


def scaling(options) -> Iterator[Table]:
    """The cost of a step from 32 to 2,048 clients, and what one slow client costs the others."""
    yield _by_clients(options)
    yield _with_a_slow_one(options)


def _by_clients(options) -> Table:
    contenders = {f"{count:,} clients": Contender(partial(_cost, count, options.seconds)) for count in _CLIENTS}
    table = interleave(f"Training in groups of {_GROUP}", contenders, options.rounds, "µs of CPU time a step")
    costs = [table.median(name) for name in contenders]
    memory = [(count, table.median(name, "last_mib")) for count, name in zip(_CLIENTS, contenders, strict=True)]
    *_, middle, last = ((more - less) / (many - few) for (few, less), (many, more) in itertools.pairwise(memory))
    table.ratios += [
        Ratio(f"highest cost ÷ that with {_CLIENTS[0]} clients", max(costs) / costs[0]),
        Ratio("highest cost ÷ lowest", max(costs) / min(costs), at_most=1.25),
        Ratio(
            "memory for a further client, past 512 ÷ below",
            last / middle if min(last, middle) > 0 else None,
            at_most=1.25,
        ),
        Ratio(
            "least memory in a run's second half ÷ its first",
            max(table.median(name, "growth") for name in contenders),
            at_most=1.05,
        ),
    ]
    table.remarks.append(f"Past 512, each client takes {1024 * last:.0f} KiB.")
    return table


def _cost(count: int, seconds: float) -> Sample:
    """The groups keep their size. Larger ones would hide any cost that grows with the clients."""
    overrides = {"env.id": _ENV, "env.count": count, "simulators.groups": count // _GROUP, "run.device": "cpu"}
    with ours.training(CARTPOLE.config, CARTPOLE.with_epochs(1).overrides | overrides) as run:
        sample = run.steady_rate(seconds)
    steady = [reading.mib for reading in run.readings if reading.clock >= run.reports[0]["clock"]]
    early, late = steady[: len(steady) // 2], steady[len(steady) // 2 :]
    # A leak raises the lowest reading. The highest depends on whether one happens to catch a batch being copied.
    details = {"steps_a_second": sample.value, "last_mib": max(late), "growth": min(late) / min(early)}
    return Sample(1e6 * sample.details["busy_cores"] / sample.value, run.peak_mib, details=details)


def _with_a_slow_one(options) -> Table:
    work = CARTPOLE.with_epochs(1).but({"env.count": 31, "run.device": options.device})
    rate = partial(ours.training_rate, work, options.seconds / 2)

    def beside() -> Sample:
        sample = rate(observation=np.zeros(4, np.float32))
        if len(sample.latencies) < options.seconds / 4 / ours.SLOW_STEP_SECONDS:
            raise Failed(f"the slow client had only {len(sample.latencies)} actions")
        sample.value -= 1 / ours.SLOW_STEP_SECONDS
        return sample

    contenders = {"beside a slow one": Contender(beside), "alone": Contender(rate)}
    table = interleave("Training on 31 CartPoles", contenders, options.rounds)
    table.compare(*contenders, at_least=0.9)
    return table
