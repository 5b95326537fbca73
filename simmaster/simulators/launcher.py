"""The `Launcher` interface for starting and stopping simulators, with `ProcessLauncher` and `InlineLauncher`."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

from simmaster.envs.seeding import global_generators_kept
from simmaster.errors import SimmasterError
from simmaster.launch.process import Process, stop_all
from simmaster.wire.client import MasterEndpoint

Groups = list[list[int]]
"""The numbers of the environments in each of one simulator's groups."""
Job = Callable[[MasterEndpoint, int], object]
"""What a launched process runs, given its master's endpoint and its incarnation (how often it has been restarted)."""


class SimulatorFailure(SimmasterError):
    """A simulator could not be started, or failed on the caller's thread."""


class Failure(NamedTuple):
    """What ended a simulator."""

    cause: str
    is_fatal: bool = False
    """Whether a restart would only meet the failure again."""
    was_killed: bool = False
    """Whether it came from SIGKILL, and so is not the environment's fault."""


class Launcher(Protocol):
    """Starts and stops a run's simulators."""

    names: list[str]
    host: str | None
    """This machine's address as the simulators reach it, if they may be on other machines."""

    def launch(self, endpoint: MasterEndpoint) -> None: ...

    def work(self, seconds: float) -> None:
        """Block for about `seconds`: step the simulator if it runs on this thread, and otherwise sleep."""

    def close(self) -> None: ...


@runtime_checkable
class RestartingLauncher(Launcher, Protocol):
    """A launcher whose simulators can be restarted one by one."""

    def start(self, name: str, incarnation: int) -> None: ...

    def is_queued(self, name: str) -> bool:
        """Return whether a simulator is still waiting to be scheduled, as for a free CPU on Ray."""

    def failures(self) -> dict[str, Failure]:
        """Return, by name, why each simulator that has exited did so. `stop` clears a simulator's entry."""

    def stack(self, name: str) -> str: ...

    def stop(self, names: Iterable[str]) -> None:
        """End these simulators, and their children."""


def jobs_for(entry: Callable[..., object], work: object, placement: Sequence[Groups], prefix: str) -> dict[str, Job]:
    """Return a job per simulator, by name. Each calls `entry(name, work, groups, endpoint, incarnation)`."""
    return {(name := f"{prefix}-{n}"): partial(entry, name, work, groups) for n, groups in enumerate(placement)}


class ProcessLauncher:
    """Runs each job in a local process."""

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self.names = list(jobs)
        self.host: str | None = None
        self._jobs, self._processes = jobs, dict[str, Process]()

    def launch(self, endpoint: MasterEndpoint) -> None:
        self._endpoint = endpoint
        for name in self.names:
            try:
                self.start(name, 0)
            except OSError as error:
                raise SimulatorFailure(f"simulator {name} could not be started: {error.strerror}.") from None

    def start(self, name: str, incarnation: int) -> None:
        self._processes[name] = Process(name, partial(self._jobs[name], self._endpoint, incarnation))

    def is_queued(self, name: str) -> bool:
        return False

    def work(self, seconds: float) -> None:
        time.sleep(seconds)

    def failures(self) -> dict[str, Failure]:
        ended = {name: process for name, process in self._processes.items() if process.wait()}
        return {name: Failure(str(each.failure), each.is_fatal, each.was_killed) for name, each in ended.items()}

    def stack(self, name: str) -> str:
        return self._processes[name].stack()

    def stop(self, names: Iterable[str]) -> None:
        stop_all([self._processes.pop(name) for name in names], patient=False)  # The run goes on meanwhile.

    def close(self) -> None:
        stop_all(self._processes.values())


class Stepper(Protocol):
    """A simulator or a finite-difference worker that its caller drives by calling `turn` in a loop."""

    def turn(self, seconds: float) -> None:
        """Do one piece of work, such as a step, waiting up to `seconds` for the master if there is none."""

    def close(self) -> None: ...


class InlineLauncher:
    """Runs one simulator on the caller's thread, for a debugger, with no time limits or restarts."""

    def __init__(self, build: Callable[..., Stepper], work: object, groups: Groups, prefix: str) -> None:
        self.names = [f"{prefix}-0"]
        self.host: str | None = None
        self._build, self._work, self._groups = build, work, groups
        self._resources = ExitStack()
        self._resources.enter_context(global_generators_kept())

    def launch(self, endpoint: MasterEndpoint) -> None:
        with self._naming_failures():
            simulator = self._build(self.names[0], endpoint, self._work, self._groups)
        self._simulator = self._resources.enter_context(closing(simulator))

    def work(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with self._naming_failures():
            while (left := deadline - time.monotonic()) > 0:
                self._simulator.turn(left)

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except SimmasterError as error:
            raise SimulatorFailure(f"simulator {self.names[0]} failed: {error}") from error.__cause__
