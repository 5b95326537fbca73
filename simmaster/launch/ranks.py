"""`Rank`: this process's index among those that `torchrun` started, and its share of the cores and environments."""

import math
import os
from typing import NamedTuple

from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.limits import usable_cores

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Rank(NamedTuple):
    """A process's rank and world size, globally and on its machine, as in `torchrun`. The default is 0 of 1."""

    number: int = 0
    of: int = 1
    local_number: int = 0
    local_of: int = 1

    @classmethod
    def from_environment(cls) -> "Rank":
        """Read the rank from the variables that `torchrun` sets."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
            return cls()
        given = [os.environ.get(name, str(default)) for name, default in zip(_VARIABLES, cls(), strict=True)]
        if all(text.isdecimal() for text in given):
            rank = cls(*map(int, given))
            if rank.number < rank.of:
                return rank._replace(local_of=max(rank.local_of, rank.local_number + 1))
        found = ", ".join(f"{name}={os.environ[name]!r}" for name in _VARIABLES if name in os.environ)
        raise ConfigError(f"the environment has {found}, which is no rank of torch.distributed's.")

    @property
    def cores(self) -> int:
        """This rank's share of the machine's cores."""
        return max(1, usable_cores() // self.local_of)

    def share(self, config: Config) -> Config:
        """Return the config with the environments, processes, groups and batch size divided by the number of ranks."""
        if self.of == 1:
            return config
        for key, count in (("env.count", config.env.count), ("simulators.groups", config.simulators.groups)):
            if count != "auto" and count % self.of:
                raise ConfigError(f"{key} is {count}, which {self.of} ranks cannot share equally.")
        update = {}
        for name, keys in (("env", ["count"]), ("simulators", ["processes", "groups"]), ("algorithm", ["batch_size"])):
            section = getattr(config, name)
            parts = {key: math.ceil(n / self.of) for key in keys if (n := getattr(section, key)) != "auto"}
            update[name] = section.model_copy(update=parts)
        return config.model_copy(update=update)
