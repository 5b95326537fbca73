"""The user's own config: how fast it trains, and what bounds it."""

import statistics
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from simmaster.config.loading import load_config, plain_config
from simmaster.envs.from_config import open_experiment
from simmaster.launch.limits import usable_cores
from simmaster.launch.ranks import Rank
from simmaster.report.bottleneck import PARTS, advise
from simmaster.simulators.probing import find_policy_mapping
from simmaster.spaces.layout import Layout

from speed import ours
from speed.tables import OURS, Contender, Sample, Table, interleave


def diagnose(options, overrides: dict) -> Table:
    """Nothing is written to its `run.dir`."""
    observation = _plain_observation(config := load_config(options.config, overrides))
    contender = Contender(partial(_measure, options.config, overrides, options.seconds, observation))
    title = " ".join(["Training", Path(options.config).name, *options.overrides])
    table = interleave(title, {OURS: contender}, options.rounds)
    busy = {part: table.median(OURS, f"{part}_busy") for part in PARTS}
    part, cores = max(busy, key=busy.get), table.median(OURS, "busy_cores")
    table.remarks += [
        f"Bound by the {part}: busy {busy[part]:.0%} of the time, with {cores:.1f} of {usable_cores()} cores in use.",
        advise(part, plain_config(config), _device(config)),
    ]
    return table


def _device(config) -> str:
    from simmaster.runtime.policies import device_of, resolve_policies  # It imports torch, so only after measuring.

    with nullcontext((config, None)) if config.env.id is None else open_experiment(config) as (config, experiment):
        return str(device_of(resolve_policies(*find_policy_mapping(config, experiment), None, Rank())))


def _measure(config: str, overrides: dict, seconds: float, observation: object) -> Sample:
    with ours.training(config, overrides, cwd=str(Path.cwd())) as run, ours.joined(run, observation) as latencies:
        sample = run.steady_rate(seconds)
    sample.latencies = latencies[1:]
    for name in (*(f"{part}_busy" for part in PARTS), "withheld"):
        sample.details[name] = statistics.median(report[name] for report in run.reports)
    return sample


def _plain_observation(config) -> object:
    """None if the run could not take one more client, or if that would hold it up."""
    takes_no_clients = "simulators that are programs of your own" in config.needs.unsupported
    is_closed = takes_no_clients or config.run.deterministic or not config.algorithm.max_lag
    if is_closed or config.env.id is None or config.simulators.listen:
        return None
    with open_experiment(config) as (config, experiment):
        _, mapping = find_policy_mapping(config, experiment)
    if mapping.several or "action_mask" in getattr(space := mapping.spaces[mapping.lead].observation, "spaces", ()):
        return None
    return (layout := Layout(space, "observation")).read(layout.blanks(1), 0)
