"""Which environments go in which group, and which groups in which process."""

from typing import Literal

import numpy as np

from simmaster.errors import ConfigError

Groups = list[list[int]]


def place(count: int, processes: int | Literal["auto"], groups: int | Literal["auto"], cores: int) -> list[Groups]:
    """The groups of each simulator. With `processes` 0 there is one simulator, which has them all."""
    cores = max(1, cores - 1)  # The master and the learner need one.
    asked = 0 if processes == "auto" else processes
    if asked > count:
        raise ConfigError(f"simulators.processes is {asked}, but env.count is only {count}. Each needs an environment.")
    if groups == "auto":
        groups = min(count, 2 * (cores if processes == "auto" else max(1, processes)))
    elif not asked <= groups <= count:
        raise ConfigError(
            f"simulators.groups is {groups}. It must be at least simulators.processes ({processes}) "
            f"and at most env.count ({count})."
        )
    simulators = max(1, min(cores, groups // 2) if processes == "auto" else processes)
    members = [part.tolist() for part in np.array_split(np.arange(count), groups)]
    return [members[index::simulators] for index in range(simulators)]
