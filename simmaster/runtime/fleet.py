"""A run's own simulators, in processes or on the caller's thread."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Protocol

import numpy as np

from simmaster.errors import ConfigError, SimmasterError
from simmaster.launch.process import Process, stop_all
from simmaster.simulators.group import Experiment
from simmaster.simulators.placement import Groups
from simmaster.simulators.simulator import Simulator, probe, simulate
from simmaster.wire.endpoints import Pipes
from simmaster.wire.spaces import Spaces


class SimulatorFailure(SimmasterError):
    """A simulator raised, ended or fell silent."""


class Fleet(Protocol):
    """Simulators that someone must keep an eye on."""

    names: list[str]

    def probe(self, check: Callable[[], None]) -> Spaces:
        """Build one environment to learn its spaces, calling `check` now and then."""

    def launch(self, pipes: Pipes) -> None:
        """Start the simulators."""

    def work(self, seconds: float) -> None:
        """Let them work for a moment. Raises `SimulatorFailure` if one has failed."""

    def whereabouts(self, name: str) -> str:
        """What a silent simulator is doing."""

    def close(self) -> None:
        """End them all."""


class ProcessFleet:
    """A process for each simulator, and one for the probe, which may hang or crash like any environment.

    With no placement it has no simulators, and needs an experiment only to probe.
    """

    def __init__(
        self, experiment: Experiment | None, placement: list[Groups], startup_seconds: float, prefix: str = "local"
    ) -> None:
        self.names = [f"{prefix}-{index}" for index in range(len(placement))]
        self._experiment, self._placement, self._startup_seconds = experiment, placement, startup_seconds
        self._processes: dict[str, Process] = {}

    def probe(self, check: Callable[[], None]) -> Spaces:
        """See `Fleet`."""
        assert self._experiment is not None
        process = Process("the environment", partial(probe, self._experiment))
        try:
            deadline = time.monotonic() + self._startup_seconds
            while not process.wait(0.05):
                check()
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"the environment was not built within simulators.startup_seconds ({self._startup_seconds:g})."
                        f" It is here:\n{process.stack()}"
                    )
        finally:
            stop_all([process])
        if process.failure is not None:
            raise ConfigError(f"env.id could not be built: {process.failure}")
        return Spaces.build(process.result)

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
        self._resources.enter_context(_global_generators_kept())

    def probe(self, check: Callable[[], None]) -> Spaces:
        """See `Fleet`."""
        try:
            return Spaces.build(probe(self._experiment))
        except SimmasterError as error:
            raise ConfigError(f"env.id could not be built: {error}") from error.__cause__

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


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """A simulator seeds the global generators, which here are the caller's."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
