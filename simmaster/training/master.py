"""The master that trains: an ordinary subclass of `SimulatorMaster`."""

import dataclasses
import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from simmaster.errors import RunError, brief
from simmaster.master.batch import Batch, Episode, environments_of
from simmaster.master.peer import Peer
from simmaster.training.run_master import RunMaster
from simmaster.training.scoreboard import Counted, Record
from simmaster.training.setup import TrainingSetup
from simmaster.training.sifting import Segment, sift
from simmaster.training.start_order import StartOrder
from simmaster.training.turns import Turns


class TrainingMaster(RunMaster):
    """Gives each batch to its policy's actor, and keeps the score. `train` constructs and runs it.

    Name a subclass under `master:` in the config, and override `_shape_rewards`, `_on_segment` or
    `_on_episode`. Its constructor gets `master.kwargs`, and must pass its positional arguments on.
    """

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: TrainingSetup, /) -> None:
        super().__init__(pipe_c2s, pipe_s2c, setup)
        self.__setup, self.__dispatcher, self.__crowd = setup, setup.progress, setup.crowd
        self.__order = StartOrder[Counted](sum(map(setup.cast.seats, setup.cast.spaces)))
        self.__turns = None if setup.teams is None else Turns(setup.teams)
        table = self._exchange.table
        table.infos.keys, table.most_clients = setup.info_keys, setup.most_clients
        table.fixed_numbers = setup.teams[-1].stop if setup.teams else 0
        setup.scoreboard.on_room = lambda: self.call_soon(self.__advance)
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
        return self.__turns is not None and self.__setup.scoreboard.reached

    def _on_batch(self, batch: Batch) -> None:
        if self.__turns is None:
            self.__hear(batch)
        else:
            self.__turns.add(batch)

    def _after_batches(self) -> None:
        self.__advance()

    def _peer_joined(self, peer: Peer) -> None:
        super()._peer_joined(peer)
        if (clients := len(self._exchange.table.idents)) > self.__crowd:
            self.__crowd = math.inf
            self._exchange.warn(
                "%d clients now complete more batches at once than algorithm.max_lag allows, so the lag will grow. "
                "Raise algorithm.batch_size to about the clients × algorithm.segment_steps.",
                clients,
            )

    def _peer_lost(self, peer: Peer, reason: str) -> None:
        self.__dispatcher.forget(peer.clients)
        self.__setup.scoreboard.count(self.__order.forget(peer.clients.tolist()))
        if self.__turns is not None:
            self.__turns.forget(peer.clients)
        super()._peer_lost(peer, reason)
        self.call_soon(self.__advance)  # A barrier may have been waiting for these clients alone.

    def __hear(self, batch: Batch) -> None:
        self.__dispatcher.observe(self.__shaped(batch))
        if batch.first.any():
            self.__order.begin(environments_of(batch)[batch.first].tolist())
        for episode in batch.episodes:
            counted = []
            if episode.policy in self.__setup.cast.spaces:  # A snapshot's are not its policy's.
                self._on_episode(record := self.__record(episode))
                self.__setup.scoreboard.log(episode.policy, record)
                counted = [Counted.of(episode.policy, record)]
            self.__setup.scoreboard.count(self.__order.end(episode.client, counted))

    def __record(self, episode: Episode) -> Record:
        name = self._exchange.table.idents[episode.client].decode(errors="replace")
        record = {"steps": self.__dispatcher.steps, "client": name, "return": episode.score, "length": episode.length}
        if episode.agent is not None:
            record |= {"client": f"{name[:-1]}{episode.agent}", "agent": episode.agent, "policy": episode.policy}
        return record | {"info": episode.info} if episode.info else record

    def __advance(self) -> None:
        scoreboard = self.__setup.scoreboard
        while not scoreboard.reached and not scoreboard.full:
            self.__dispatcher.advance(self._exchange.reply_batch)
            if self.__turns is None or self.__dispatcher.withholding.running or not (batches := self.__turns.take()):
                return
            for batch in batches:
                self.__hear(batch)
        if scoreboard.reached:
            self.stop()

    def __shaped(self, batch: Batch) -> Batch:
        if type(self)._shape_rewards is TrainingMaster._shape_rewards or batch.policy not in self.__dispatcher.trainers:
            return batch
        given = self._shape_rewards(batch)
        given = batch.reward if given is None else given
        reward = np.asarray(given)
        if reward.shape != (len(batch),) or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
            raise RunError(
                f"{type(self).__name__}._shape_rewards gave {brief(given)}, not {len(batch)} finite numbers."
            )
        return dataclasses.replace(batch, reward=reward.astype(np.float32))
