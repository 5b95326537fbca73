"""Dividing a run's environments into groups (batches stepped together), and the groups among processes."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from simmaster.config.schema import MAX_CLIENTS, Config
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.envs.timing import Timing
from simmaster.errors import ConfigError
from simmaster.launch.limits import free_ram, spare_processes
from simmaster.launch.ranks import Rank
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import Groups
from simmaster.simulators.sizing import Choice, Machine, Workload, choose_processes, describe_step
from simmaster.spaces.layout import Layout
from simmaster.wire.codec import MAX_MESSAGE_BYTES

PROCESS_BYTES = 40 << 20
"""The RAM that a simulator process shares with no other, before it builds an environment."""
_ONE_TEAM_BYTES = 1024


class Placement(NamedTuple):
    """Where one rank's environments run. It is decided once at each start, and is never saved."""

    simulators: Sequence[Groups] = ()
    """The environments' run-wide numbers, as [simulator][group][index]."""
    description: str = ""
    """What was chosen and why, as in "2 simulator processes, enough to fill the cores: a step computes for 400 µs"."""
    local_simulators: int = 0
    """How many of the simulators are on this machine."""
    busy_cores: int = 0
    """How many of this machine's cores they keep busy, which is fewer if they wait."""


NO_SIMULATORS = Placement()


def placement_for(
    config: Config, mapping: PolicyMapping, timing: Timing | None, rank: Rank, ray_cpus: int | None = None
) -> Placement:
    """Place this rank's share of the environments on its share of the machine, or on `ray_cpus` of a cluster."""
    share, kind = rank.share(config), simulator_kind(config)
    settings, count = share.simulators, share.env.count
    if settings.launcher == "none" or config.env.tensor is True:
        return NO_SIMULATORS
    check_counts(share)
    choice = _processes_for(share, timing, rank, ray_cpus)
    largest = _largest_group(share, mapping)
    is_one_group = timing and choice.processes == 1 and count <= largest and _second_group_would_wait(share, rank)
    groups = choice.processes if is_one_group or _has_one_team(share, mapping) else settings.groups
    simulators = place(count, choice.processes, groups, largest)
    if settings.groups == "auto":
        simulators = list(map(kind.regroup, simulators))
    numbered = [[[rank.number * count + number for number in group] for group in groups] for groups in simulators]
    description = _describe(share, choice) + (f": {describe_step(timing.step)}" if timing else "")
    local = choice.processes if settings.launcher == "local" else 0
    load = timing.step.computing / timing.step.seconds if timing and timing.step.waiting else 1
    return Placement(numbered, description, local, min(rank.cores, round(local * load)))


def _second_group_would_wait(config: Config, rank: Rank) -> bool:
    """Return whether a lone simulator should have one group, since the learner leaves it and the master one core.

    A second group steps while the master answers the first. With no core for that, it only doubles the messages.
    """
    settings, is_learner_busy = config.simulators, config.needs.keeps_a_core_busy
    return settings.groups == "auto" and settings.launcher == "local" and rank.cores <= 2 and is_learner_busy


def _describe(config: Config, choice: Choice) -> str:
    if config.simulators.processes == 0:
        return f"this process, {choice.reason}"
    noun = f"{simulator_kind(config).noun} {'processes' if choice.processes > 1 else 'process'}"
    return f"{choice.processes:,} {noun}{' on Ray' if config.simulators.launcher == 'ray' else ''}, {choice.reason}"


def follows_timing(config: Config) -> bool:
    """Return whether the number of processes follows from how long the environment's steps take.

    In a deterministic run it never does, since environments that share a process may share some state.
    """
    settings = config.simulators
    is_open = settings.processes == "auto" and settings.launcher != "none" and not config.run.deterministic
    return is_open and config.env.count > 1 and settings.groups != 1


def _processes_for(share: Config, timing: Timing | None, rank: Rank, ray_cpus: int | None) -> Choice:
    settings, count, kind = share.simulators, share.env.count, simulator_kind(share)
    if settings.processes != "auto":
        return Choice(max(1, settings.processes), "as simulators.processes says")
    most_groups = count if settings.groups == "auto" else settings.groups
    if most_groups == 1:
        return Choice(1, "since there is one group")
    untimed = max(1, min(ray_cpus or rank.cores - kind.master_cores, most_groups // 2))
    if timing is None:
        cause = "a deterministic run is not timed" if share.run.deterministic else "a step could not be timed"
        return Choice(untimed, f"going by the cores alone: {cause}")
    work = Workload(
        count=count,
        groups=settings.groups,
        timing=timing,
        overheads=kind.overheads(share),
        steps=share.run.steps / rank.of,
        timeout_seconds=settings.timeout_seconds,
        startup_seconds=settings.startup_seconds,
    )
    if ray_cpus:  # Each simulator reserves a CPU, even if it only waits.
        return choose_processes(work, Machine(ray_cpus, math.inf, ray_cpus, has_master=False), untimed)
    machine = Machine(rank.cores, free_ram() // rank.local_of, spare_processes() // rank.local_of)
    return choose_processes(work, machine, untimed)


def check_counts(config: Config) -> None:
    """Raise `ConfigError` if the processes or the groups that the config sets cannot each have an environment."""
    count, processes, groups = config.env.count, config.simulators.processes, config.simulators.groups
    if config.simulators.launcher == "none":
        return
    asked = 0 if processes == "auto" else processes
    if asked > count:
        raise ConfigError(f"simulators.processes is {asked}, but env.count is only {count}. Each needs an environment.")
    if groups != "auto" and not asked <= groups <= count:
        raise ConfigError(
            f"simulators.groups is {groups}. It must be at least simulators.processes ({processes}) "
            f"and at most env.count ({count})."
        )


def place(count: int, processes: int, groups: int | Literal["auto"], largest: int = MAX_CLIENTS) -> list[Groups]:
    """Split `count` environments as [process][group][index].

    `auto` gives each process two groups, or as many more as keep each within `largest` environments.
    """
    if groups == "auto":  # However many there are, none straddles the middle: see `halves`.
        in_each_half = processes * math.ceil(count / (2 * processes * largest))
        parts = [part for half in np.array_split(np.arange(count), 2) for part in np.array_split(half, in_each_half)]
    else:
        parts = np.array_split(np.arange(count), groups)
    members = [part.tolist() for part in parts if len(part)]
    return [members[index::processes] for index in range(processes)]


def teams_for(config: Config, mapping: PolicyMapping) -> list[range]:
    """Return the ranges of environments that take turns in a deterministic run, which follow from its config alone."""
    count = config.env.count
    return [range(count)] if _has_one_team(config, mapping) else halves(count, config.simulators.groups)


def _has_one_team(config: Config, mapping: PolicyMapping) -> bool:
    """Return whether a deterministic run steps all its environments at once, and not as two teams in turn.

    With little to observe, steps tend to be so quick that a second team's messages cost more time than they hide.
    """
    is_small = config.env.count * _observation_bytes(mapping) <= _ONE_TEAM_BYTES
    return config.run.deterministic and config.simulators.groups == "auto" and is_small


def halves(count: int, groups: int | Literal["auto"]) -> list[range]:
    """Split the environment numbers into two halves that cut no group, however many processes and cores there are."""
    [members] = place(count, 1, groups)
    middle = members[(len(members) - 1) // 2][-1] + 1
    return [team for team in (range(middle), range(middle, count)) if team]


def most_in_one_process(config: Config) -> int:
    """Return how many environments may safely share a process: `env.count` over any fixed `simulators.processes`."""
    processes = config.simulators.processes
    return max(1, config.env.count // (1 if processes == "auto" else processes or 1))


def _largest_group(config: Config, mapping: PolicyMapping) -> int:
    """Return how many environments' steps fit in one message. Raise `ConfigError` if a group must have more."""
    if not simulator_kind(config).sends_observations:
        return MAX_CLIENTS
    observations = _observation_bytes(mapping)
    most = int(0.99 * MAX_MESSAGE_BYTES) // (2 * observations + 64)  # A step that ends an episode sends two.
    needed = 1 if config.simulators.groups == "auto" else math.ceil(config.env.count / config.simulators.groups)
    if needed > most:
        raise ConfigError(
            f"a group of {needed:,} environments, with observations of {observations:,} bytes, could "
            f"send more in one step than a message's {MAX_MESSAGE_BYTES >> 20} MiB. At most {most:,} fit in a group. "
            "Raise simulators.groups, or make the observations or a vector environment smaller."
        )
    return most


def _observation_bytes(mapping: PolicyMapping) -> int:
    """Return the size of one environment's observations, for all its agents."""
    return sum(mapping.seats(name) * Layout(each.observation, "").row_bytes for name, each in mapping.spaces.items())
