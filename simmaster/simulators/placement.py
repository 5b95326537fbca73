"""Dividing a run's environments into groups (batches stepped together), and the groups among processes."""

import math
from typing import Literal

import numpy as np

from simmaster.config.schema import Config
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError
from simmaster.simulators.kind import simulator_kind
from simmaster.simulators.launcher import Groups
from simmaster.spaces.layout import Layout
from simmaster.wire.codec import MAX_MESSAGE_BYTES, WireError, dumps, loads

PROCESS_BYTES = 40 << 20
"""The RAM that a simulator process shares with no other, before it builds an environment."""


def placement_for(config: Config, cores: int) -> list[Groups]:
    """Return the environment numbers of the simulators that the config launches, as [process][group][index]."""
    settings = config.simulators
    if settings.launcher == "none":
        return []
    kind = simulator_kind(config)
    placement = place(config.env.count, settings.processes, settings.groups, cores - kind.master_cores)
    return list(map(kind.regroup, placement)) if settings.groups == "auto" else placement


def place(count: int, processes: int | Literal["auto"], groups: int | Literal["auto"], cores: int) -> list[Groups]:
    """Split `count` environments as [process][group][index], for `cores` cores. `processes` 0 counts as one."""
    cores = max(1, cores)
    asked = 0 if processes == "auto" else processes
    if asked > count:
        raise ConfigError(f"simulators.processes is {asked}, but env.count is only {count}. Each needs an environment.")
    if groups == "auto":  # However many there are, none straddles the middle: see `teams`.
        wanted = cores if processes == "auto" else max(1, processes)
        parts = [part for half in np.array_split(np.arange(count), 2) for part in np.array_split(half, wanted)]
    elif asked <= groups <= count:
        parts = np.array_split(np.arange(count), groups)
    else:
        raise ConfigError(
            f"simulators.groups is {groups}. It must be at least simulators.processes ({processes}) "
            f"and at most env.count ({count})."
        )
    members = [part.tolist() for part in parts if len(part)]
    simulators = max(1, min(cores, len(members) // 2) if processes == "auto" else processes)
    return [members[index::simulators] for index in range(simulators)]


def teams(count: int, groups: int | Literal["auto"]) -> list[range]:
    """Split the environment numbers into two halves that cut no group, however many processes and cores there are."""
    [members] = place(count, 0, groups, 1)
    middle = members[(len(members) - 1) // 2][-1] + 1
    return [team for team in (range(middle), range(middle, count)) if team]


def most_in_one_process(config: Config) -> int:
    """Return how many environments may safely share a process: `env.count` over any fixed `simulators.processes`."""
    processes = config.simulators.processes
    return max(1, config.env.count // (1 if processes == "auto" else processes or 1))


def fit_message_size(config: Config, mapping: PolicyMapping, cores: int) -> Config:
    """Return the config with enough groups that each one's step fits in a message, or raise a `ConfigError`."""
    try:
        loads(dumps([spaces.describe() for spaces in mapping.roles.values()], compress=False))
    except WireError:
        raise ConfigError(
            "the environment's spaces have too many different bounds to be sent to the master. "
            "Give each large Box the same bounds throughout, or bounds for each channel."
        ) from None
    observations = sum(
        mapping.seats(name) * Layout(each.observation, "").row_bytes for name, each in mapping.spaces.items()
    )
    most = int(0.99 * MAX_MESSAGE_BYTES) // (2 * observations + 64)  # A step that ends an episode sends two.
    groups = [group for groups in placement_for(config, cores) for group in groups]
    if not simulator_kind(config).sends_observations or max(map(len, groups), default=0) <= most:
        return config
    if not most or config.simulators.groups != "auto":
        raise ConfigError(
            f"a group of {max(map(len, groups)):,} environments, with observations of {observations:,} bytes, could "
            f"send more in one step than a message's {MAX_MESSAGE_BYTES >> 20} MiB. At most {most:,} fit in a group. "
            "Raise simulators.groups, or make the observations or a vector environment smaller."
        )
    enough = max(len(groups), math.ceil(config.env.count / most))
    return config.model_copy(update={"simulators": config.simulators.model_copy(update={"groups": enough})})
