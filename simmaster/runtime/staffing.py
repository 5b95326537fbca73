"""Choosing a run's fleet, by its launcher and its rank."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from simmaster.config.addresses import Address
from simmaster.config.schema import Config
from simmaster.errors import ConfigError
from simmaster.launch.ranks import Rank
from simmaster.runtime.fleet import Fleet, InlineFleet, ProcessFleet, SimulatorFailure, Stepper, jobs_for
from simmaster.runtime.ray_cluster import open_cluster
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import Groups, placement_for
from simmaster.simulators.simulator import Simulator, simulate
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
            yield Staff(ProcessFleet({}), keys)
            return
        kind, entry, work = _occupation(config, experiment)
        if settings.launcher == "ray":
            host, cpus = resources.enter_context(open_cluster(settings, rank))
            from simmaster.runtime.ray_fleet import RayFleet

            assert keys is not None
            placement = _placement(share, cpus + (not config.evolves), rank)  # No CPU is kept for the master there.
            fleet: Fleet = RayFleet(jobs_for(entry, work, placement, prefix), keys, settings.startup_seconds)
        elif settings.processes == 0:
            fleet = InlineFleet(kind, work, _placement(share, rank.cores, rank)[0], prefix)
        else:
            fleet = ProcessFleet(jobs_for(entry, work, _placement(share, rank.cores, rank), prefix))
        yield Staff(resources.enter_context(closing(fleet)), keys, host)


def describe_staff(config: Config, rank: Rank) -> str:
    """The whole run's, in a few words."""
    settings, ranks = config.simulators, f", on each of {rank.of} ranks" * (rank.of > 1)
    if settings.launcher == "none":
        return f"a master for outside simulators{ranks}"
    share = rank.share(config)
    count = len(placement_for(share, rank.cores))
    where = (
        f"in {count} {'worker' if config.evolves else 'simulator'} process{'es' * (count > 1)}"
        if settings.processes
        else "in this process"
    )
    return f"{share.env.count} × {config.env.name} {'on Ray' if settings.launcher == 'ray' else where}{ranks}"


def _occupation(config: Config, experiment: Experiment) -> tuple[Callable[..., Stepper], Callable[..., None], object]:
    """The class, the job of a process that holds one, and what both are given."""
    if not config.evolves:
        return Simulator, simulate, experiment
    from simmaster.evolve.plan import Plan  # Here, since they import torch.
    from simmaster.evolve.worker import Worker, work

    return Worker, work, Plan.of(config, experiment)


def _placement(share: Config, cores: int, rank: Rank) -> list[Groups]:
    """No two ranks' environments have the same number."""
    first = rank.number * share.env.count
    return [[[first + number for number in group] for group in groups] for groups in placement_for(share, cores)]
