"""The master that trains: an ordinary subclass of `SimulatorMaster`."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from simmaster.config.references import open_callable
from simmaster.config.schema import MasterConfig
from simmaster.config.values import own_copy
from simmaster.errors import ConfigError, RunError, brief, explain_call
from simmaster.learn.threads import prepare_thread, take_own_stream, wait_for_stream
from simmaster.master.batch import Batch, Episode, environments_of
from simmaster.master.connection import Connection
from simmaster.master.master import SimulatorMaster
from simmaster.training.collector import Collector
from simmaster.training.episode_stats import Counted, Record, StartOrder
from simmaster.training.lockstep import Lockstep
from simmaster.training.progress import Progress
from simmaster.training.segment_hook import Segment, sift
from simmaster.training.setup import Setup, TrainingSetup


class RunMaster(SimulatorMaster):
    """It runs the learners' threads beside its own, and leaves its failures for `train` to raise."""

    unanswered_seconds = math.inf  # It withholds actions on purpose.

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: Setup[Progress]) -> None:
        spaces = setup.mapping.roles if setup.mapping.several else setup.mapping.spaces[setup.mapping.lead]
        timeout = setup.timeout_seconds
        super().__init__(pipe_c2s, pipe_s2c, timeout_seconds=timeout, spaces=spaces, keys=setup.keys, insecure=True)
        self.__setup, self.__device = setup, setup.learners[setup.mapping.lead].policy.device
        wait_for_stream(self.__device)  # The caller's stream, which need not be the default one, wrote the weights.

    def run(self) -> None:
        """Serve until stopped, with the learners running beside."""
        try:
            prepare_thread()
            take_own_stream(self.__device, urgent=True)
            for learner in self.__setup.progress.learning.values():
                learner.start()
        except Exception as error:
            self.error = error
            self.stop()  # So the loop only frees the addresses.
        super().run()
        for learner in self.__setup.progress.learning.values():
            learner.stop(drain=self._must_drain())
        if isinstance(self.__setup.progress, Collector):  # A traceback or the user may keep this master for long.
            self.__setup.progress.close()

    def _must_drain(self) -> bool:
        """Whether batches that still wait at the end are learned from."""
        return False

    def _report_error(self, error: BaseException) -> None:
        """`train` raises it."""


class TrainingMaster(RunMaster):
    """Gives each batch to its policy's actor, and keeps the score. `train` constructs and runs it.

    Name a subclass under `master:` in the config, and override `_shape_rewards`, `_on_segment` or
    `_on_episode`. Its constructor gets `master.kwargs`, and must pass its positional arguments on.
    """

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: TrainingSetup, /) -> None:
        super().__init__(pipe_c2s, pipe_s2c, setup)
        self.__setup, self.__collector, self.__crowd = setup, setup.progress, setup.crowd
        self.__order = StartOrder[Counted](sum(map(setup.mapping.seats, setup.mapping.spaces)))
        self.__turns = None if setup.teams is None else Lockstep(setup.teams)
        table = self._wire.table
        table.infos.keys, table.most_clients = setup.info_keys, setup.most_clients
        table.fixed_numbers = setup.teams[-1].stop if setup.teams else 0
        setup.stats.on_room = lambda: self.call_soon(self.__advance)
        for trainer in setup.progress.trainers.values():
            trainer.learning.on_update = lambda: self.call_soon(self.__advance)
            if type(self)._on_segment is not TrainingMaster._on_segment:
                trainer.sift = partial(sift, self._on_segment)

    # For subclasses to override.

    def _shape_rewards(self, batch: Batch) -> ArrayLike | None:
        """The rewards to learn from, one for each row. Logged returns stay the environment's own."""
        return None

    def _on_segment(self, segment: Segment) -> bool | None:
        """One client's steps, [time, ...], on their way to the learner. Edit them, or drop them with False."""
        return None

    def _on_episode(self, record: Record) -> None:
        """A whole game has ended. `record` is its line of `episodes.jsonl`, and may be given more keys."""

    # The loop.

    def _must_drain(self) -> bool:
        """Whether a batch that waits at the target is learned must not depend on timing."""
        return self.__turns is not None and self.__setup.stats.reached

    def _on_batch(self, batch: Batch) -> None:
        if self.__turns is None:
            self.__hear(batch)
        else:
            self.__turns.add(batch)

    def _after_batches(self) -> None:
        self.__advance()

    def _add_connection(self, connection: Connection) -> None:
        super()._add_connection(connection)
        if (clients := len(self._wire.table.idents)) > self.__crowd:
            self.__crowd = math.inf
            self._wire.warn(
                "%d clients now complete more batches at once than algorithm.max_lag allows, so the lag will grow. "
                "Raise algorithm.batch_size to about the clients × algorithm.segment_steps.",
                clients,
            )

    def _drop_connection(self, connection: Connection, reason: str) -> None:
        self.__collector.forget(connection.clients)
        self.__setup.stats.count(self.__order.forget(connection.clients.tolist()))
        if self.__turns is not None:
            self.__turns.forget(connection.clients)
        super()._drop_connection(connection, reason)
        self.call_soon(self.__advance)  # A barrier may have been waiting for these clients alone.

    def __hear(self, batch: Batch) -> None:
        self.__collector.observe(self.__shaped(batch))
        if batch.first.any():
            self.__order.begin(environments_of(batch)[batch.first].tolist())
        for episode in batch.episodes:
            counted = []
            if episode.policy in self.__setup.mapping.spaces:  # A snapshot's are not its policy's.
                self._on_episode(record := self.__record(episode))
                self.__setup.stats.log(episode.policy, record)
                counted = [Counted.of(episode.policy, record)]
            self.__setup.stats.count(self.__order.end(episode.client, counted))

    def __record(self, episode: Episode) -> Record:
        name = self._wire.table.idents[episode.client].decode(errors="replace")
        record = {"steps": self.__collector.steps, "client": name, "return": episode.score, "length": episode.length}
        if episode.agent is not None:
            record |= {"client": f"{name[:-1]}{episode.agent}", "agent": episode.agent, "policy": episode.policy}
        return record | {"info": episode.info} if episode.info else record

    def __advance(self) -> None:
        stats = self.__setup.stats
        while not stats.reached and not stats.full:
            self.__collector.advance(self._wire.reply_batch)
            if self.__turns is None or self.__collector.withholding.running or not (batches := self.__turns.take()):
                return
            for batch in batches:
                self.__hear(batch)
        if stats.reached:
            self.stop()

    def __shaped(self, batch: Batch) -> Batch:
        if type(self)._shape_rewards is TrainingMaster._shape_rewards or batch.policy not in self.__collector.trainers:
            return batch
        given = self._shape_rewards(batch)
        given = batch.reward if given is None else given
        reward = np.asarray(given)
        if reward.shape != (len(batch),) or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
            raise RunError(
                f"{type(self).__name__}._shape_rewards gave {brief(given)}, not {len(batch)} finite numbers."
            )
        return dataclasses.replace(batch, reward=reward.astype(np.float32))


MasterFactory = Callable[[str, str, TrainingSetup], TrainingMaster]

_KEY = "master.class"
_NEVER_CALLED = ("_on_state", "_on_datapoint", "_on_episode_over", "_process_msg")


@contextmanager
def open_master_factory(settings: MasterConfig | None) -> Iterator[MasterFactory]:
    """What builds the run's master. The user's code stays importable until the block ends."""
    if settings is None:
        yield TrainingMaster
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
        if hasattr(master, "_wire"):  # It has bound its addresses.
            master.stop()
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"{_KEY}: {kind.__name__}(*args, **master.kwargs) failed. Its __init__ must pass *args on.\n"
            + explain_call(error)
        ) from error
    return master
