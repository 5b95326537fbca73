"""`Driver`: whatever keeps a run's experience coming, as the run sees it. That is usually a master and simulators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from simmaster.master.connection import Connection
from simmaster.master.controls import Controls
from simmaster.master.env_states import EnvStates
from simmaster.simulators.launcher import Launcher
from simmaster.simulators.supervisor import Supervisor
from simmaster.training.lockstep import Lockstep
from simmaster.training.master import RunMaster


class Driver(ABC):
    """Starts the learners, keeps the environments stepping, and stops both. The thread that called `train` uses it."""

    master: RunMaster | None = None
    """The thread that acts, if there is one."""
    lockstep: Lockstep | None = None
    """What orders and records that master's steps, in a deterministic run."""

    def __init__(self, env_states: EnvStates) -> None:
        self.env_states = env_states
        self.env_params: dict[str, Any] = {}

    @property
    @abstractmethod
    def clients(self) -> int: ...

    @property
    @abstractmethod
    def has_started(self) -> bool: ...

    @property
    @abstractmethod
    def is_stopping(self) -> bool: ...

    @property
    def error(self) -> BaseException | None:
        """What ended the thread that acts."""
        return None if self.master is None else self.master.error

    @property
    def dropped_messages(self) -> int:
        return 0

    @property
    def unsolved_failure(self) -> str | None:
        """Why a simulator failed, if it has not worked since."""
        return None

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def work(self, seconds: float) -> bool:
        """Let the environments run for about `seconds`, and return whether acting has ended of its own accord."""

    def supervise(self, check: Callable[[], None]) -> None:  # noqa: B027
        """Restart any simulator that has failed, or raise. `check` may abort a wait."""

    @abstractmethod
    def stop(self) -> None:
        """Ask acting and learning to end."""

    @abstractmethod
    def set_env_params(self, params: dict[str, Any]) -> None: ...

    @abstractmethod
    def simulator_seconds(self) -> float:
        """Return the time that the environments have spent stepping."""

    def env_metrics(self) -> dict[str, float]:
        """Return the metrics that the environments have logged since the last call."""
        return {}

    def heartbeat(self) -> object:
        """Return a value for the watchdog, which stays the same only while the thread that acts is stuck."""
        return object()


class SimulatorTime:
    """Accumulates the simulators' busy time, averaged over their clients, while simulators connect and leave."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._seen: dict[Connection, float] = {}

    def read(self, connections: Sequence[Connection]) -> float:
        """Add the work that these connections have done since the last call, and return the total."""
        before, self._seen = self._seen, {connection: connection.busy_seconds for connection in connections}
        work = [(len(each.clients), seconds - before.get(each, 0.0)) for each, seconds in self._seen.items()]
        self._seconds += sum(count * seconds for count, seconds in work) / max(1, sum(count for count, _ in work))
        return self._seconds


class MasterDriver(Driver):
    """A master on its own thread, which starts and stops the learners, and the simulators that feed it."""

    master: RunMaster

    def __init__(
        self,
        master: RunMaster,
        controls: Controls,
        launcher: Launcher,
        supervisor: Supervisor | None,
        lockstep: Lockstep | None,
    ) -> None:
        super().__init__(controls.env_states)
        self.master, self.controls, self._launcher, self._supervisor = master, controls, launcher, supervisor
        self.lockstep, self._simulator_time = lockstep, SimulatorTime()

    @property
    def clients(self) -> int:
        return self.controls.clients

    @property
    def has_started(self) -> bool:
        return self.master.ident is not None

    @property
    def is_stopping(self) -> bool:
        return self.master.stopping

    @property
    def dropped_messages(self) -> int:
        return self.controls.dropped_messages

    @property
    def unsolved_failure(self) -> str | None:
        return self._supervisor.unsolved_failure if self._supervisor else None

    def start(self) -> None:
        self.master.start()

    def work(self, seconds: float) -> bool:
        self._launcher.work(seconds)
        return not self.master.is_alive()

    def supervise(self, check: Callable[[], None]) -> None:
        if self._supervisor is not None and not self.master.stopping:  # Remote simulators end when its sockets close.
            self._supervisor.tick(check)

    def stop(self) -> None:
        self.master.stop()

    def set_env_params(self, params: dict[str, Any]) -> None:
        self.env_params = params
        self.controls.set_env_params(params)

    def simulator_seconds(self) -> float:
        return self._simulator_time.read(self.controls.connections())

    def heartbeat(self) -> object:
        return self.controls.last_tick
