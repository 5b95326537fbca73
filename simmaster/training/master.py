"""The master that trains: an ordinary subclass of `SimulatorMaster`."""

from collections import deque

from simmaster.master.batch import Batch
from simmaster.master.master import SimulatorMaster
from simmaster.master.peers import Numbers
from simmaster.training.scoreboard import Record
from simmaster.training.setup import DEFAULT_POLICY, Setup
from simmaster.training.threads import prepare_thread
from simmaster.wire.codec import WireError
from simmaster.wire.spaces import Spaces


class TrainingMaster(SimulatorMaster):
    """Gives each batch to its policy's trainer, and keeps the score. `train` constructs and runs it."""

    def __init__(self, pipe_c2s: str, pipe_s2c: str, setup: Setup) -> None:
        super().__init__(pipe_c2s, pipe_s2c, timeout_seconds=setup.timeout_seconds)
        self._lost_peers: deque[tuple[bytes, str]] = deque()
        """(name, reason), until whoever launched them takes it."""
        self.__setup = setup
        for trainer in setup.trainers.values():
            trainer.learning.on_update = lambda: self._call(self.__advance)

    def run(self) -> None:
        """Serve until stopped, with the learners running beside."""
        learners = [trainer.learning for trainer in self.__setup.trainers.values()]
        prepare_thread()
        for learner in learners:
            learner.start()
        super().run()
        for learner in learners:
            learner.stop()
            learner.join()

    def _on_episode(self, record: Record) -> None:
        """A whole game has ended. `record` is its line of `episodes.jsonl`."""

    def _on_batch(self, batch: Batch) -> None:
        trainer = self.__setup.trainers[DEFAULT_POLICY]
        trainer.observe(batch)
        for client, score, length in batch.episodes:
            name = self._client_table.idents[client].decode(errors="replace")
            record = {"steps": trainer.pacing.steps, "client": name, "return": score, "length": length}
            self._on_episode(record)
            self.__setup.scoreboard.add(record)
        self.__advance()

    def _on_peer_joining(self, name: bytes, spaces: Spaces) -> None:
        if spaces != self.__setup.spaces:
            raise WireError(f"its spaces are {tuple(spaces)}, but this run's are {tuple(self.__setup.spaces)}")

    def _on_peer_lost(self, name: bytes, clients: Numbers, reason: str) -> None:
        for trainer in self.__setup.trainers.values():
            trainer.forget(clients)
        self._lost_peers.append((name, reason))
        self.__advance()  # A barrier may have been waiting for these clients alone.

    def __advance(self) -> None:
        if self.__setup.scoreboard.reached:
            self.stop()
            return
        for trainer in self.__setup.trainers.values():
            trainer.advance(self.reply_batch)
