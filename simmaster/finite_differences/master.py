"""The master of a finite-difference run. It takes returns, and answers each worker with the latest θ."""

import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from simmaster.config.algorithms import FiniteDifferencesConfig
from simmaster.config.schema import DEFAULT_POLICY
from simmaster.finite_differences.learner import FiniteDifferenceLearner
from simmaster.finite_differences.messages import UNPERTURBED, Parameters, Returns
from simmaster.finite_differences.population import tag_of
from simmaster.finite_differences.return_buffer import ReturnBuffer
from simmaster.learn.handle import LearnerHandle
from simmaster.master.connection import BatchedConnection, Connection
from simmaster.policy.policy import Policy
from simmaster.policy.tensors import Tensors, to_numpy
from simmaster.spaces.layout import Arrays
from simmaster.stopwatch import Stopwatch
from simmaster.training.episode_stats import Counted, StartOrder
from simmaster.training.master import RunMaster
from simmaster.training.progress import OtherRanks
from simmaster.training.setup import Setup


class _Edition(NamedTuple):
    """What workers play with, after `number` updates."""

    number: int
    epoch: int
    tag: int
    theta: Any
    shared: Arrays


class Evolution:
    """The run's `Progress`. The master's thread calls `receive`, and `advance` after each update."""

    def __init__(
        self, evolver: FiniteDifferenceLearner, settings: FiniteDifferencesConfig, steps: int, budget: int
    ) -> None:
        self.steps, self.other_ranks, self.began, self.is_masked = steps, OtherRanks({}, 0), False, False
        self.batch_size = settings.batch_size
        self.acting, self.withholding = Stopwatch(), Stopwatch()
        self.learning = {DEFAULT_POLICY: LearnerHandle(evolver, self._publish, lambda step: 1)}
        self._evolver, self._budget, self._thread = evolver, budget, self.learning[DEFAULT_POLICY]
        self._checksum = evolver.noise.checksum()
        self._experiment = zlib.crc32(repr([evolver.lineage, settings.noise_std, self._checksum]).encode())
        self.intake = ReturnBuffer(evolver, settings, self._experiment)
        self._publish(evolver.policy, evolver.updates)
        self._edition, self.is_learning = self._published, True
        self.advance(updated=True)

    @property
    def updates(self) -> int:
        """See `Progress`."""
        return self._thread.updates

    @property
    def finished(self) -> bool:
        """See `Progress`."""
        return self.steps >= self._budget and not self.is_learning

    def steps_of(self, role: str) -> int:
        """See `Progress`."""
        return self.steps

    def masked(self, policy: str) -> bool:
        """See `Progress`."""
        return self.is_masked

    def pools(self) -> dict[str, Tensors]:
        """See `Progress`."""
        return {}

    def counts(self) -> Mapping[str, int]:
        """See `Progress`."""
        dropped = dict(self.intake.dropped)
        return {
            "dropped_returns": sum(dropped.values()),
            **{f"dropped_returns/{k}": n for k, n in dropped.items() if n},
        }

    def receive(self, message: Returns) -> list[Any]:
        """One that has been checked. Gives its episodes."""
        if message.experiment == self._experiment:
            self.steps += message.steps
            self.began, self.is_masked = self.began or message.steps > 0, self.is_masked or message.masked
        return self.intake.add(message)

    def advance(self, updated: bool) -> None:
        """Take up any new θ, and start an update if there are returns for one."""
        if updated:
            self._edition = self._published
            self.intake.begin_epoch(self._edition.epoch, self._edition.tag)
        if updated or not self.is_learning:
            harvest = self.intake.take(self.steps)
            self.is_learning = harvest is not None
            if harvest is not None:
                self._thread.submit(harvest)

    def parameters(self, incarnation: int, theirs: int, params: dict[str, Any]) -> Parameters:
        """For a worker that has that edition."""
        number, epoch, _, theta, shared = self._edition
        theta, shared = (np.zeros(0, np.float32), {}) if theirs == number else (theta, shared)
        ids, left = (incarnation, self._experiment, self._checksum), max(0, self._budget - self.steps)
        return Parameters(*ids, number, epoch, theta, shared, left, self.intake.has_probes, params)

    def _publish(self, policy: Policy, updates: int) -> None:
        """On the learner's thread."""
        population, epoch = self._evolver.population, self._evolver.epoch
        theta, shared = population.theta(), {name: each.clone() for name, each in population.shared().items()}
        self._published = _Edition(updates, epoch, tag_of(theta, epoch), to_numpy(theta), to_numpy(shared))


class FiniteDifferenceMaster(RunMaster):
    """Joins the workers to an `Evolution`. `train` constructs and runs it."""

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: Setup[Evolution]) -> None:
        super().__init__(pipe_c2s, pipe_s2c, setup)
        self.__evolution, self.__stats = setup.progress, setup.stats
        self.__owed: dict[
            BatchedConnection, tuple[int, int]
        ] = {}  # The edition that each has, and the update it waits for.
        self.__order = StartOrder[Counted]()
        self._wire.check_returns = self.__check
        setup.progress.learning[DEFAULT_POLICY].on_update = partial(self.call_soon, partial(self.__advance, True))

    def _add_connection(self, connection: Connection) -> None:
        super()._add_connection(connection)
        self.__order.begin(self.__idents(connection))

    def _drop_connection(self, connection: Connection, reason: str) -> None:
        self.__stats.count(self.__order.forget(self.__idents(connection)))
        super()._drop_connection(connection, reason)

    def __idents(self, connection: Connection) -> list[bytes]:
        return [self._wire.table.idents[client] for client in connection.clients.tolist()]

    def __check(self, connection: BatchedConnection, message: Returns) -> Callable[[], None]:
        self.__evolution.intake.check(message)
        return partial(self.__receive, connection, message)

    def __receive(self, connection: BatchedConnection, message: Returns) -> None:
        evolution, name = self.__evolution, connection.name.decode(errors="replace")
        with evolution.acting:
            for each in evolution.receive(message):
                record = {"steps": evolution.steps, "client": f"{name}/{each.environment}", "return": each.reward}
                record |= {"length": each.length, "perturbed": each.noise != UNPERTURBED}
                record |= {"info": each.info} if each.info else {}
                self.__stats.log(DEFAULT_POLICY, record)
                ident = b"%s/%d" % (connection.name, each.environment)
                self.__stats.count(self.__order.end(ident, [Counted.of(DEFAULT_POLICY, record)]))
                connection.episodes += 1
            due = evolution.updates + -(-len(message.returns) // evolution.batch_size)
            self.__owed[connection] = message.edition, due
            self.__advance(False)

    def __advance(self, updated: bool) -> None:
        """A worker's answer waits for the updates that its returns pay for. It plays on, and gets a fresher θ."""
        if self.__stats.reached:
            self.stop()
            return
        (evolution := self.__evolution).advance(updated)
        for connection, (edition, due) in list(self.__owed.items()):
            if evolution.updates >= due or not evolution.is_learning:
                del self.__owed[connection]
                params, connection.new_params = connection.new_params, {}
                self._wire.reply_to_worker(connection, evolution.parameters(connection.incarnation, edition, params))
