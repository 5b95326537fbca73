"""A run's own simulators, in processes or on the caller's thread."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Protocol

from simmaster.errors import SimmasterError
from simmaster.launch.process import Process, stop_all
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import Groups
from simmaster.simulators.seeding import global_generators_kept
from simmaster.simulators.simulator import Simulator, simulate
from simmaster.wire.endpoints import Pipes


class SimulatorFailure(SimmasterError):
    """A simulator could not be started, or failed on the caller's thread."""


class Fleet(Protocol):
    """Simulators that start and end with a run."""

    names: list[str]

    def launch(self, pipes: Pipes) -> None:
        """Start the simulators."""

    def work(self, seconds: float) -> None:
        """Let them work for a moment."""

    def close(self) -> None:
        """End them all."""


class ProcessFleet:
    """A process for each simulator. With no placement it has none, and needs no experiment."""

    def __init__(self, experiment: Experiment | None, placement: list[Groups], prefix: str = "local") -> None:
        self._placement = {f"{prefix}-{index}": groups for index, groups in enumerate(placement)}
        self.names = list(self._placement)
        self._experiment = experiment
        self._processes: dict[str, Process] = {}

    def launch(self, pipes: Pipes) -> None:
        """See `Fleet`."""
        self._pipes = pipes
        for name in self.names:
            try:
                self.start(name, 0)
            except OSError as error:
                raise SimulatorFailure(f"simulator {name} could not be started: {error.strerror}.") from None

    def start(self, name: str, incarnation: int) -> None:
        """Start one that is not running."""
        assert self._experiment is not None
        entry = partial(simulate, name, self._pipes, self._experiment, self._placement[name], incarnation)
        self._processes[name] = Process(name, entry)

    def work(self, seconds: float) -> None:
        """See `Fleet`."""
        time.sleep(seconds)

    def failures(self) -> dict[str, str]:
        """What ended each one that has ended, until it is stopped."""
        return {name: str(process.failure) for name, process in self._processes.items() if process.wait()}

    def whereabouts(self, name: str) -> str:
        """What a silent one is doing."""
        return self._processes[name].stack()

    def stop(self, names: Iterable[str]) -> None:
        """End these, and all that they started."""
        stop_all([self._processes.pop(name) for name in names])

    def close(self) -> None:
        """See `Fleet`."""
        stop_all(self._processes.values())


class InlineFleet:
    """One simulator on the caller's thread, where a debugger works. It has no time limits, and is never restarted."""

    def __init__(self, experiment: Experiment, groups: Groups) -> None:
        self.names = ["local-0"]
        self._experiment, self._groups = experiment, groups
        self._resources = ExitStack()
        self._resources.enter_context(global_generators_kept())

    def launch(self, pipes: Pipes) -> None:
        """See `Fleet`."""
        with self._naming_failures():
            simulator = Simulator(self.names[0], pipes, self._experiment, self._groups)
        self._simulator = self._resources.enter_context(closing(simulator))

    def work(self, seconds: float) -> None:
        """See `Fleet`."""
        deadline = time.monotonic() + seconds
        with self._naming_failures():
            while (left := deadline - time.monotonic()) > 0:
                self._simulator.turn(left)

    def close(self) -> None:
        """See `Fleet`."""
        self._resources.close()

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except SimmasterError as error:
            raise SimulatorFailure(f"simulator {self.names[0]} failed: {error}") from error.__cause__
