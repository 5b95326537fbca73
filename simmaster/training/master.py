"""The master that trains: an ordinary subclass of `SimulatorMaster`."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from simmaster.errors import RunError, brief
from simmaster.master.batch import Batch
from simmaster.master.master import SimulatorMaster
from simmaster.master.peer import Peer
from simmaster.segments import Segments
from simmaster.training.scoreboard import Record
from simmaster.training.setup import DEFAULT_POLICY, Setup
from simmaster.training.threads import prepare_thread
from simmaster.training.turns import Turns


class TrainingMaster(SimulatorMaster):
    """Gives each batch to its policy's trainer, and keeps the score. `train` constructs and runs it.

    Name a subclass under `master:` in the config, and override `_shape_rewards`, `_on_segment` or
    `_on_episode`. Its constructor gets `master.kwargs`, and must pass its positional arguments on.
    """

    unanswered_seconds = math.inf  # It withholds actions on purpose.

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: Setup) -> None:
        super().__init__(pipe_c2s, pipe_s2c, timeout_seconds=setup.timeout_seconds, spaces=setup.spaces)
        self._is_supervised: Callable[[Peer, str], bool] = lambda peer, reason: False
        """Told of each lost simulator. True means that whoever launched it will deal with it."""
        self.__setup = setup
        self.__turns = None if setup.teams is None else Turns(setup.teams)
        table = self._exchange.table
        table.infos.keys, table.most_clients = setup.info_keys, setup.most_clients
        table.fixed_numbers = setup.teams is not None
        setup.scoreboard.on_room = lambda: self.call_soon(self.__advance)
        for trainer in setup.trainers.values():
            trainer.learning.on_update = lambda: self.call_soon(self.__advance)
            if type(self)._on_segment is not TrainingMaster._on_segment:
                trainer.sift = self.__sift

    # For subclasses to override.

    def _shape_rewards(self, batch: Batch) -> ArrayLike | None:
        """The rewards to learn from, one for each row. Logged returns stay the environment's own."""
        return None

    def _on_segment(self, segment: Segments) -> bool | None:
        """One client's steps, [time, ...], on their way to the learner. Edit them in place, or drop them with False."""
        return None

    def _on_episode(self, record: Record) -> None:
        """A whole game has ended. `record` is its line of `episodes.jsonl`, and may be given more keys."""

    # The loop.

    def run(self) -> None:
        """Serve until stopped, with the learners running beside."""
        learners = [trainer.learning for trainer in self.__setup.trainers.values()]
        prepare_thread()
        for learner in learners:
            learner.start()
        super().run()
        for learner in learners:  # Whether a batch that waits at the target is learned must not depend on timing.
            learner.stop(drain=self.__turns is not None and self.__setup.scoreboard.reached)

    def _on_batch(self, batch: Batch) -> None:
        if self.__turns is None:
            self.__hear(batch)
        else:
            self.__turns.add(batch)
        self.__advance()

    def _peer_lost(self, peer: Peer, reason: str) -> None:
        for trainer in self.__setup.trainers.values():
            trainer.forget(peer.clients)
        if self.__turns is not None:
            self.__turns.forget(peer.clients)
        if self._is_supervised(peer, reason):
            self._forget_clients(peer)
        else:
            super()._peer_lost(peer, reason)
        self.call_soon(self.__advance)  # A barrier may have been waiting for these clients alone.

    def _set_env_params(self, params: dict[str, Any]) -> None:
        self.call_soon(partial(self._exchange.table.set_params, params))

    def _report_error(self, error: BaseException) -> None:
        """`train` raises it."""

    def __hear(self, batch: Batch) -> None:
        trainer = self.__setup.trainers[DEFAULT_POLICY]
        trainer.observe(self.__shaped(batch))
        for client, score, length, info in batch.episodes:
            name = self._exchange.table.idents[client].decode(errors="replace")
            record = {"steps": trainer.pacing.steps, "client": name, "return": score, "length": length}
            if info:
                record["info"] = info
            self._on_episode(record)
            self.__setup.scoreboard.add(record)

    def __advance(self) -> None:
        scoreboard, trainers = self.__setup.scoreboard, self.__setup.trainers.values()
        while not scoreboard.reached and not scoreboard.full:
            for trainer in trainers:
                trainer.advance(self._exchange.reply_batch)
            if self.__turns is None or any(trainer.withholding.running for trainer in trainers):
                return
            if (batch := self.__turns.take()) is None:
                return
            self.__hear(batch)
        if scoreboard.reached:
            self.stop()

    def __shaped(self, batch: Batch) -> Batch:
        if type(self)._shape_rewards is TrainingMaster._shape_rewards:
            return batch
        given = self._shape_rewards(batch)
        given = batch.reward if given is None else given
        reward = np.asarray(given)
        if reward.shape != (len(batch),) or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
            raise RunError(
                f"{type(self).__name__}._shape_rewards gave {brief(given)}, not {len(batch)} finite numbers."
            )
        return dataclasses.replace(batch, reward=reward.astype(np.float32))

    def __sift(self, segments: Segments) -> Segments:
        verdicts = [self._on_segment(segments.one(index)) for index in range(segments.valid.shape[1])]
        return segments.select(np.array([not isinstance(v, bool | np.bool_) or bool(v) for v in verdicts]))
