"""A lender's workers, whose processes outlive their master."""

from collections.abc import Iterable, Mapping
from functools import partial

from simmaster.launch.standby import Bench
from simmaster.runtime.fleet import Job, ProcessFleet


class StandbyFleet(ProcessFleet):
    """It takes its processes from the bench, and gives them back when it closes. Each job gets its `Standby` last."""

    def __init__(self, jobs: Mapping[str, Job], bench: Bench) -> None:
        super().__init__(jobs)
        self._bench = bench

    def start(self, name: str, incarnation: int) -> None:
        """See `KeptFleet`."""
        self._processes[name] = self._bench.start(name, partial(self._jobs[name], self._uplink, incarnation))

    def stop(self, names: Iterable[str]) -> None:
        """See `KeptFleet`."""
        self._bench.stop([self._processes.pop(name) for name in names])

    def close(self) -> None:
        """See `Fleet`."""
        while self._processes:
            self._bench.rest(self._processes.popitem()[1])
