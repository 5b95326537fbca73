"""`TrainingMaster`: the master that `train` runs. It feeds the collector, and users subclass it to edit experience."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from simmaster.config.references import open_callable
from simmaster.config.schema import MAX_CLIENTS, Config, MasterConfig
from simmaster.config.values import own_copy
from simmaster.envs.multiagent.policy_mapping import PolicyMapping
from simmaster.errors import ConfigError, RunError, brief, explain_call
from simmaster.learn.threads import prepare_thread, take_own_stream, wait_for_stream
from simmaster.master.batch import Batch
from simmaster.master.connection import Connection
from simmaster.master.master import SimulatorMaster
from simmaster.segments import Segments
from simmaster.training.collector import Collector, Hooks
from simmaster.training.episode_stats import Record
from simmaster.training.lockstep import Lockstep
from simmaster.training.progress import Progress
from simmaster.training.segment_hook import Segment, apply_segment_hook
from simmaster.wire.keys import MasterKeys

_KEY = "master.class"
_NEVER_CALLED = ("_on_state", "_on_datapoint", "_on_episode_over", "_process_msg")


class ClientLimits(NamedTuple):
    """How many clients a master can serve, since any number may connect from outside the run."""

    most: int = MAX_CLIENTS
    """Further clients are refused, since their steps would not fit in RAM."""
    within_lag: float = math.inf
    """Further clients bring a warning, since they complete more batches at once than `max_lag` allows."""


class MasterSetup(NamedTuple):
    """The config and shared objects that a `RunMaster` is constructed with, after its two addresses."""

    config: Config
    mapping: PolicyMapping
    progress: Progress
    limits: ClientLimits
    keys: MasterKeys | None
    timeout_seconds: float
    lockstep: Lockstep | None


class RunMaster(SimulatorMaster):
    """The base of any run's master. It starts and stops the learners, and leaves its failures for `train` to raise."""

    unanswered_seconds = math.inf  # It withholds actions on purpose.

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: MasterSetup) -> None:
        mapping, timeout = setup.mapping, setup.timeout_seconds
        spaces = mapping.roles if mapping.several else mapping.spaces[mapping.lead]
        super().__init__(pipe_c2s, pipe_s2c, timeout_seconds=timeout, spaces=spaces, keys=setup.keys, insecure=True)
        self._wire.table.most_clients = setup.limits.most
        self.__setup, self.__device = setup, next(iter(setup.progress.learning.values())).policy.device
        wait_for_stream(self.__device)  # The caller's stream, which need not be the default one, wrote the weights.

    def run(self) -> None:
        """Start the learners' threads, serve simulators until stopped, and then stop the learners."""
        progress = self.__setup.progress
        try:
            prepare_thread()
            take_own_stream(self.__device, urgent=True)
            for learner in progress.learning.values():
                learner.start(partial(self.call_soon, self._after_batches), progress.withholding)
        except Exception as error:
            self.error = error
            self.stop()  # The loop then only frees the addresses.
        super().run()
        for learner in progress.learning.values():  # In a deterministic run, timing must not decide what is learned.
            learner.stop(drain=self.__setup.config.run.deterministic)
        progress.close()  # A traceback or the user may keep this master for long.

    def _report_error(self, error: BaseException) -> None:
        """Log nothing, since `train` raises the error."""


MasterFactory = Callable[[str, str, MasterSetup], RunMaster]


class TrainingMaster(RunMaster):
    """The master that trains: it passes all that arrives to the collector. `train` constructs and runs it.

    Name a subclass under `master:` in the config, and override `_shape_rewards`, `_on_segment` or
    `_on_episode`. Its constructor gets `master.kwargs`, and must pass its positional arguments on.
    """

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: MasterSetup, /) -> None:
        super().__init__(pipe_c2s, pipe_s2c, setup)
        assert isinstance(setup.progress, Collector)
        config, self.__collector, self.__within_lag = setup.config, setup.progress, setup.limits.within_lag
        self.__hooks = Hooks(self.__shaped, self.__edited, lambda record: self._on_episode(record))
        self.__arrived: list[Batch] = []
        self._wire.table.infos.keys = config.env.info_keys
        self.__lockstep = self._wire.table.tape_keeper = setup.lockstep
        if self.__lockstep is not None:
            self.__lockstep.source, self._wire.table.fixed_numbers = self._wire, config.env.count
            self._wire.joins_batches = False

    # For subclasses to override.

    def _shape_rewards(self, batch: Batch) -> ArrayLike | None:
        """Return the rewards to learn from, one for each row. Logged returns stay the environment's own."""
        return None

    def _on_segment(self, segment: Segment) -> bool | None:
        """Edit one client's steps, [time, ...], before the learner gets them, or drop them by returning False."""
        return None

    def _on_episode(self, record: Record) -> None:
        """Override this to see each finished episode. Keys added to `record` go into `episodes.jsonl`."""

    # For the server to call.

    def _on_batch(self, batch: Batch) -> None:
        if self.__lockstep is None:
            self.__arrived.append(batch)
        else:
            self.__lockstep.add(batch)

    def _after_batches(self) -> None:
        if self.__lockstep is None:
            batches, self.__arrived = self.__arrived, []
            self.__collector.step(batches, self._wire, self.__hooks)
        else:
            self.__lockstep.advance(self.__hooks)
        if self.__collector.stats.reached:
            self.stop()

    def _connection_admitted(self, connection: Connection) -> None:
        super()._connection_admitted(connection)
        if (clients := len(self._wire.table.idents)) > self.__within_lag:
            self.__within_lag = math.inf
            self._wire.warn(
                "%d clients now complete more batches at once than algorithm.max_lag allows, so the lag will grow. "
                "Raise algorithm.batch_size to about the clients × algorithm.segment_steps.",
                clients,
            )

    def _connection_removed(self, connection: Connection, reason: str) -> None:
        if self.__lockstep is None:
            self.__collector.forget(connection.clients)
        else:
            self.__lockstep.lose(connection)
        super()._connection_removed(connection, reason)
        self.call_soon(self._after_batches)  # A barrier may have been waiting for these clients alone.

    def __shaped(self, batch: Batch) -> Batch:
        if type(self)._shape_rewards is TrainingMaster._shape_rewards:
            return batch
        given = self._shape_rewards(batch)
        given = batch.reward if given is None else given
        reward = np.asarray(given)
        if reward.shape != (len(batch),) or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
            name = type(self).__name__
            raise RunError(f"{name}._shape_rewards gave {brief(given)}, not {len(batch)} finite numbers.")
        return dataclasses.replace(batch, reward=reward.astype(np.float32))

    def __edited(self, policy: str, segments: Segments) -> Segments:
        is_overridden = type(self)._on_segment is not TrainingMaster._on_segment
        return apply_segment_hook(self._on_segment, segments, policy) if is_overridden else segments


@contextmanager
def open_master_factory(settings: MasterConfig | None) -> Iterator[MasterFactory | None]:
    """Yield a constructor for the user's master class, or None if there is none. It stays importable until exit."""
    if settings is None:
        yield None
        return
    with open_callable(settings.class_, _KEY) as found:
        if not isinstance(found, type) or not issubclass(found, TrainingMaster):
            raise ConfigError(f"{_KEY}: {brief(found)} is not a subclass of simmaster.TrainingMaster.")
        for hook in _NEVER_CALLED:
            if getattr(found, hook) is not getattr(TrainingMaster, hook):
                raise ConfigError(
                    f"{_KEY}: {found.__name__} overrides {hook}, which a TrainingMaster never calls: it works on whole "
                    "batches. Use _shape_rewards, _on_segment or _on_episode, or subclass SimulatorMaster."
                )
        yield partial(_construct, found, own_copy(settings.kwargs))


def _construct(kind: type[TrainingMaster], kwargs: dict[str, object], *arguments: object) -> TrainingMaster:
    master = kind.__new__(kind)
    try:
        master.__init__(*arguments, **kwargs)  # type: ignore[misc]
        if not hasattr(master, "_wire"):
            raise ConfigError(f"{_KEY}: {kind.__name__}.__init__ must call super().__init__(*args).")
    except Exception as error:
        if hasattr(master, "_wire"):  # Its sockets are bound already.
            master.stop()
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"{_KEY}: {kind.__name__}(*args, **master.kwargs) failed. Its __init__ must pass *args on.\n"
            + explain_call(error)
        ) from error
    return master
