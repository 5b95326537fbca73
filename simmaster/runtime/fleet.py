"""A run's own simulators, in processes or on the caller's thread."""

import time
from collections.abc import Iterator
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
    """A simulator raised, ended or fell silent."""


class Fleet(Protocol):
    """Simulators that someone must keep an eye on."""

    names: list[str]

    def launch(self, pipes: Pipes) -> None:
        """Start the simulators."""

    def work(self, seconds: float) -> None:
        """Let them work for a moment. Raises `SimulatorFailure` if one has failed."""

    def whereabouts(self, name: str) -> str:
        """What a silent simulator is doing."""

    def close(self) -> None:
        """End them all."""


class ProcessFleet:
    """A process for each simulator. With no placement it has none, and needs no experiment."""

    def __init__(self, experiment: Experiment | None, placement: list[Groups], prefix: str = "local") -> None:
        self.names = [f"{prefix}-{index}" for index in range(len(placement))]
        self._experiment, self._placement = experiment, placement
        self._processes: dict[str, Process] = {}

    def launch(self, pipes: Pipes) -> None:
        """See `Fleet`."""
        for name, groups in zip(self.names, self._placement, strict=True):
            assert self._experiment is not None
            self._processes[name] = Process(name, partial(simulate, name, pipes, self._experiment, groups))

    def work(self, seconds: float) -> None:
        """See `Fleet`."""
        time.sleep(seconds)
        for name, process in self._processes.items():
            if process.wait():
                raise SimulatorFailure(f"simulator {name} failed: {process.failure}")

    def whereabouts(self, name: str) -> str:
        """See `Fleet`."""
        return self._processes[name].stack()

    def close(self) -> None:
        """See `Fleet`."""
        stop_all(self._processes.values())


class InlineFleet:
    """One simulator on the caller's thread, where a debugger works. It still speaks through the sockets."""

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

    def whereabouts(self, name: str) -> str:
        """Never needed: under a debugger nothing has a time limit."""
        return ""

    def close(self) -> None:
        """See `Fleet`."""
        self._resources.close()

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except SimmasterError as error:
            raise SimulatorFailure(f"simulator {self.names[0]} failed: {error}") from error.__cause__
