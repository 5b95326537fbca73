"""The master of a finite-difference run, which receives workers' returns and replies with the latest weights."""

import math
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from simmaster.config.schema import DEFAULT_POLICY
from simmaster.finite_differences.learner import FiniteDifferenceLearner
from simmaster.finite_differences.messages import UNPERTURBED, Parameters, Returns
from simmaster.finite_differences.return_buffer import ReturnBuffer
from simmaster.learn.handle import LearnerHandle
from simmaster.master.connection import BatchedConnection, Connection
from simmaster.master.server import Accept
from simmaster.training.episode_stats import EpisodeStats
from simmaster.training.master import MasterSetup, RunMaster
from simmaster.training.progress import Progress
from simmaster.wire import messages, plain

_NO_STATES = "this master trains by finite differences, so it takes no states. Add workers with `simmaster simulate`"


class Coordinator(Progress):
    """Batches workers' returns for the learner, and holds the latest weights to send back. It uses no sockets."""

    def __init__(self, handle: LearnerHandle, stats: EpisodeStats, steps: int, budget: int, masked: bool) -> None:
        super().__init__({DEFAULT_POLICY: handle}, stats, steps)
        learner = handle.learner
        assert isinstance(learner, FiniteDifferenceLearner)
        self._handle, self._budget, self._masked = handle, budget, masked
        self._checksum = learner.noise.checksum()
        self._experiment = zlib.crc32(repr([learner.lineage, learner.settings.noise_std, self._checksum]).encode())
        self.batch_size, self.is_learning = learner.settings.batch_size, False
        self.returns = ReturnBuffer(learner, learner.settings, self._experiment)
        self._edition = learner.acting_weights()
        self.returns.begin_epoch(self._edition.epoch, self._edition.tag)
        self.finished = steps >= budget

    def steps_here(self) -> dict[str, int]:
        return {DEFAULT_POLICY: self._steps}

    def masked(self, policy: str) -> bool:
        return self._masked

    def extra_metrics(self) -> Mapping[str, int]:
        dropped = dict(self.returns.dropped)
        by_cause = {f"dropped_returns/{cause}": count for cause, count in dropped.items() if count}
        return {"dropped_returns": sum(dropped.values()), **by_cause}

    def receive(self, worker: bytes, message: Returns) -> int:
        """Buffer and log the episodes in a worker's checked message, and return how many there were."""
        if message.experiment == self._experiment:
            self._steps += message.steps
            self.began, self._masked = self.began or message.steps > 0, self._masked or message.masked
        episodes = self.returns.add(message)
        for each in episodes:
            ident = b"%s/%d" % (worker, each.environment)
            record = {"steps": self.steps, "client": ident.decode(errors="replace"), "return": each.reward}
            record |= {"length": each.length, "perturbed": each.noise != UNPERTURBED}
            self.stats.end(ident, DEFAULT_POLICY, record | {"info": each.info} if each.info else record)
        return len(episodes)

    def advance(self) -> None:
        """Fetch any new weights from the learner, and start an update if it is idle and there are enough returns."""
        self.is_learning = self._handle.backlog > 0  # Read first, since an update publishes its θ before it ends.
        if published := self._handle.take_weights():
            self._edition = published.weights
            self.returns.begin_epoch(self._edition.epoch, self._edition.tag)
        if not self.is_learning and (batch := self.returns.take(self._steps)) is not None:
            self.is_learning = True
            self._handle.submit(batch)
        self.finished = self._steps >= self._budget and not self.is_learning

    def parameters(self, incarnation: int, theirs: int, params: dict[str, Any]) -> Parameters:
        """Build the reply to a worker with version `theirs` of the weights, omitting them if those are the latest."""
        number, epoch, _, theta, shared = self._edition
        theta, shared = (np.zeros(0, np.float32), {}) if theirs == number else (theta, shared)
        ids, left = (incarnation, self._experiment, self._checksum), max(0, self._budget - self._steps)
        return Parameters(*ids, number, epoch, theta, shared, left, self.returns.has_probes, params)


class FiniteDifferenceMaster(RunMaster):
    """Connects the workers to a `Coordinator`. `train` constructs and runs it."""

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: MasterSetup) -> None:
        super().__init__(pipe_c2s, pipe_s2c, setup)
        assert isinstance(setup.progress, Coordinator)
        self._coordinator = setup.progress
        self._owed: dict[BatchedConnection, tuple[int, int]] = {}  # (The worker's edition, the update it awaits.)
        self._wire.handle_from_simulators([Returns], self._check_returns)
        self._wire.refuse([messages.States, messages.Games, plain.Request, plain.Feed], _NO_STATES)

    def _connection_admitted(self, connection: Connection) -> None:
        super()._connection_admitted(connection)
        self._coordinator.stats.begin(self._idents(connection))

    def _connection_removed(self, connection: Connection, reason: str) -> None:
        self._coordinator.stats.forget(self._idents(connection))
        super()._connection_removed(connection, reason)

    def _idents(self, connection: Connection) -> list[bytes]:
        return [self._wire.table.idents[client] for client in connection.clients.tolist()]

    def _check_returns(self, message: Returns, connection: BatchedConnection) -> Accept:
        self._coordinator.returns.check(message)
        return partial(self._receive, connection, message)

    def _receive(self, connection: BatchedConnection, message: Returns) -> None:
        coordinator = self._coordinator
        connection.count_own_steps(message.steps, message.seconds)
        with coordinator.acting:
            connection.episodes += coordinator.receive(connection.name, message)
            due = coordinator.updates + math.ceil(len(message.returns) / coordinator.batch_size)
            self._owed[connection] = message.edition, due
            self._after_batches()

    def _after_batches(self) -> None:
        """Reply to the workers whose returns have been learned from. They play on meanwhile, and get newer weights."""
        if (coordinator := self._coordinator).stats.reached:
            self.stop()
            return
        updates = coordinator.updates  # Read first, so that the θ which `advance` takes up is at least this new.
        coordinator.advance()
        for connection, (edition, due) in list(self._owed.items()):
            if updates >= due or not coordinator.is_learning:
                del self._owed[connection]
                params, connection.new_params = connection.new_params, {}
                self._wire.send(connection, coordinator.parameters(connection.incarnation, edition, params))
