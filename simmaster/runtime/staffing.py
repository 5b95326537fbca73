"""Choosing a run's fleet, by its launcher and its rank."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from simmaster.config.addresses import Address
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.ranks import Rank
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet, SimulatorFailure, jobs_for
from simmaster.runtime.ray_cluster import open_cluster
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import Groups, placement_for
from simmaster.simulators.simulator import simulate
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import MasterKeys
from simmaster.wire.line import Uplink


class Staff(NamedTuple):
    """One rank's simulators, which have yet to start."""

    fleet: Fleet
    keys: MasterKeys | None
    host: str | None = None
    """This machine as they reach it, if they may be on others."""

    def launch(self, pipes: Pipes) -> None:
        """For the master that listens at `pipes`, or will."""
        if pipes.c2s.startswith("tcp://") and (address := Address.parse(pipes.c2s)).is_everywhere:
            pipes = Pipes(*address._replace(host=self.host or address.local.host).pair)
        try:
            self.fleet.launch(Uplink(pipes, self.keys.for_own_client() if self.keys and not self.host else None))
        except SimulatorFailure as failure:
            raise ConfigError(str(failure)) from failure.__cause__


@contextmanager
def open_staff(config: Config, experiment: Experiment | None, keys: MasterKeys | None, rank: Rank) -> Iterator[Staff]:
    """They end with the block."""
    share, prefix = rank.share(config), "local" + f"-{rank.number}" * (rank.of > 1)
    settings, host = share.simulators, None
    with ExitStack() as resources:
        if experiment is None or settings.launcher == "none":
            fleet: Fleet = ProcessFleet({})
        elif settings.launcher == "ray":
            host, processes = resources.enter_context(open_cluster(settings, rank))
            from simmaster.runtime.ray_fleet import RayFleet

            assert keys is not None
            jobs = jobs_for(simulate, experiment, _placement(share, processes + 1, rank), prefix)
            fleet = RayFleet(jobs, keys, settings.startup_seconds)
        elif settings.processes == 0:
            fleet = InlineFleet(experiment, _placement(share, rank.cores, rank)[0], prefix)
        else:
            fleet = ProcessFleet(jobs_for(simulate, experiment, _placement(share, rank.cores, rank), prefix))
        yield Staff(resources.enter_context(closing(fleet)), keys, host)


def describe_staff(config: Config, rank: Rank) -> str:
    """The whole run's, in a few words."""
    settings, ranks = config.simulators, f", on each of {rank.of} ranks" * (rank.of > 1)
    if settings.launcher == "none":
        return f"a master for outside simulators{ranks}"
    share = rank.share(config)
    count = len(placement_for(share, rank.cores))
    where = f"in {count} simulator process{'es' * (count > 1)}" if settings.processes else "in this process"
    return f"{share.env.count} × {config.env.name} {'on Ray' if settings.launcher == 'ray' else where}{ranks}"


def _placement(share: Config, cores: int, rank: Rank) -> list[Groups]:
    """No two ranks' environments have the same number."""
    first = rank.number * share.env.count
    return [[[first + number for number in group] for group in groups] for groups in placement_for(share, cores)]
