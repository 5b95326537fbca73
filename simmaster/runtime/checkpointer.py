"""When snapshots are taken, and what becomes of them: checkpoints, and evaluations."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from simmaster.config.schema import Config
from simmaster.evaluation.evaluator import Evaluator
from simmaster.policy.tensors import Tensors
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.checkpoints import Checkpoints, Snapshot
from simmaster.rundir.folder import RunFolder
from simmaster.runtime.best import BestTracker
from simmaster.runtime.user_states import UserStates
from simmaster.runtime.watchdog import Watchdog
from simmaster.training.progress import Progress
from simmaster.training.setup import Setup


class _Every:
    """True once for each multiple of `steps` that is passed. Never, if that is None."""

    def __init__(self, steps: int | None, start: int) -> None:
        self._steps, self._passed = steps, 0
        self.take(start)

    def take(self, steps: int) -> bool:
        before, self._passed = self._passed, steps // self._steps if self._steps else 0
        return self._passed > before


class _Uses(NamedTuple):
    """What a snapshot is for."""

    save: bool
    keep: bool
    evaluate: bool
    propose: bool = False
    is_last: bool = False


class _Order(NamedTuple):
    """A snapshot to come. It waits only behind batches of earlier steps, so all but its tensors are taken at once."""

    steps: int
    facts: dict[str, Any]
    user_states: dict[str, bytes]
    states: dict[str, Future[Tensors]]
    pools: dict[str, Tensors]
    uses: _Uses


class Checkpointer:
    """Used by the caller's thread alone. `facts` gives what a checkpoint holds beside its tensors and `user_states`."""

    def __init__(
        self,
        folder: RunFolder,
        setup: Setup[Progress],
        config: Config,
        evaluator: Evaluator | None,
        facts: Callable[[], dict[str, Any]],
        user_states: UserStates,
        watchdog: Watchdog,
    ) -> None:
        self.checkpoints = Checkpoints(folder.lock_folder)
        self.digest: str | None = None
        """Of the latest checkpoint's weights."""
        self.digests: dict[str, str] = {}
        """The same by policy, if the environment has several agents."""
        self.scores: dict[str, float | None] = {} if evaluator is None else {"eval_return_mean": None}
        """The latest evaluation's, as reports name it."""
        self._setup, self._settings, self._evaluator, self._facts = setup, config.run, evaluator, facts
        self._folder, self._watchdog, self._progress = folder, watchdog, setup.progress
        self._user_states = user_states
        self._keeping = _Every(config.run.keep_every_steps, self._progress.steps)
        self._evaluating = _Every(config.eval.every_steps if config.eval else None, self._progress.steps)
        episodes = min(config.run.return_window, config.env.count) // 4
        self._peak = None if evaluator else BestTracker(self.checkpoints, setup.stats, episodes)
        self._pending: _Order | None = None
        self._last_save = time.monotonic()
        self._last_evaluated = self._updates_at_resume = self._last_proposed = -1

    def carry_on(self, resumed: Checkpoint, same_measure: bool) -> None:
        """Take up the best score and the last evaluation, unless scores are measured anew."""
        self.checkpoints.carry_on(resumed, same_measure)
        self._updates_at_resume = self._progress.updates
        self._last_save = -math.inf  # So that the new config is on record as soon as it has been used.
        self._note_digests(Snapshot(0, {name: each.state_dict() for name, each in self._setup.learners.items()}, {}))
        if same_measure and self._evaluator is not None:
            for line in self._folder.evaluations():
                self._last_evaluated, self.scores["eval_return_mean"] = line["updates"], line["return_mean"]

    def tick(self) -> bool:
        """Order a snapshot if one is due, and deal with it once it comes. True if that wrote the latest checkpoint."""
        steps, updates = self._progress.steps, self._progress.updates
        if self._peak is not None:
            self._peak.judge(updates)
        if self._pending is None and self.worth_saving:
            save = time.monotonic() - self._last_save >= self._settings.checkpoint_seconds
            propose = self._peak is not None and updates > self._last_proposed and self._peak.wants_candidate
            if any(uses := _Uses(save, self._keeping.take(steps), self._evaluating.take(steps), propose)):
                self._pending = self._order(uses)
        if (order := self._pending) is None or not all(future.done() for future in order.states.values()):
            return False
        self._pending = None
        self._fulfil(order)
        return order.uses.save

    def save_now(self, keep: bool = False, evaluate: bool = False, is_last: bool = False) -> Path:
        """Write a checkpoint as soon as the learners are between updates."""
        if (earlier := self._pending) is not None:
            self._pending = None
            self._fulfil(earlier)
            del earlier  # Its snapshot would otherwise stay in RAM beside the next one.
        keep = self._keeping.take(self._progress.steps) or keep
        path = self._fulfil(self._order(_Uses(True, keep, evaluate, is_last=is_last)))
        assert path is not None
        return path

    def evaluation(self) -> dict[str, Any] | None:
        """A line of `eval.jsonl`, if one has finished. The best one's snapshot is the best checkpoint."""
        if self._evaluator is None or (finished := self._evaluator.poll()) is None:
            return None
        snapshot, scores = finished
        if scores["return_mean"] is not None:
            self.checkpoints.offer(snapshot, scores["return_mean"])
        self.scores["eval_return_mean"] = scores["return_mean"]
        return {"steps": snapshot.steps, "updates": snapshot.updates, **scores}

    @property
    def evaluating(self) -> bool:
        """Whether an evaluation has yet to finish."""
        return self._evaluator is not None and self._evaluator.busy

    @property
    def worth_saving(self) -> bool:
        """Not until a resumed run makes an update: a requeued job would spend its steps and checkpoints on failing."""
        return self._progress.updates > self._updates_at_resume

    def _order(self, uses: _Uses) -> _Order:
        """The steps are read last, so that nothing in the logs or the weights lies beyond them."""
        user_states, facts = self._user_states.collect(), self._facts()
        states = {name: thread.snapshot() for name, thread in self._progress.learning.items()}
        return _Order(self._progress.steps, facts, user_states, states, self._progress.pools(), uses)

    def _fulfil(self, order: _Order) -> Path | None:
        """Wait for the snapshot and deal with it. Gives the checkpoint that will last longest."""
        states = {
            name: self._await(name, order.states.get(name)) | order.pools.get(name, {}) for name in self._setup.learners
        }
        snapshot, uses, path = Snapshot(order.steps, states, order.facts, order.user_states), order.uses, None
        self._folder.sync_logs()
        if uses.save:
            self.checkpoints.save(snapshot, self._last_score(snapshot) if uses.is_last else None)
            path, self._last_save = self.checkpoints.latest, time.monotonic()
            self._note_digests(snapshot)
            self._folder.write_config(order.facts["config"])
        if uses.propose and self._peak is not None:
            self._last_proposed = snapshot.updates
            self._peak.propose(snapshot)
        if uses.evaluate and self._evaluator is not None and snapshot.updates > self._last_evaluated:
            self._last_evaluated = snapshot.updates
            self._evaluator.submit(snapshot)
        return self.checkpoints.keep(snapshot) if uses.keep else path

    def _last_score(self, snapshot: Snapshot) -> float | None:
        """Settle any candidate, and give the score with which a run's last checkpoint competes to be the best.

        Evaluations choose the best if there are any. Otherwise the training returns do, but not a lucky few.
        """
        if self._peak is None:
            return None
        self._peak.judge(snapshot.updates, is_last_chance=True)
        is_full = len(snapshot.facts["returns"]) >= self._settings.return_window
        return float(snapshot.facts["return_mean"]) if is_full else None

    def _note_digests(self, snapshot: Snapshot) -> None:
        self.digest = snapshot.weights_sha256(snapshot.states)
        self.digests = {
            name: snapshot.weights_sha256([name]) for name in snapshot.states if self._setup.mapping.several
        }

    def _await(self, name: str, future: Future[Tensors] | None) -> Tensors:
        """A frozen policy has no `future`."""
        if future is not None:
            self._watchdog.wait(self._progress.learning[name], future.done)
        return future.result() if future is not None and future.done() else self._setup.learners[name].state_dict()
