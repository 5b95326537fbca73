"""When snapshots are taken, and what becomes of them: checkpoints, and evaluations."""

import concurrent.futures
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from simmaster.config.schema import Config
from simmaster.policy.tensors import Tensors
from simmaster.runtime.checkpoints import Checkpoints, Snapshot
from simmaster.runtime.evaluator import Evaluator
from simmaster.training.setup import DEFAULT_POLICY, Setup


class _Every:
    """True once for each multiple of `steps` that is passed. Never, if that is None."""

    def __init__(self, steps: int | None) -> None:
        self._steps, self._passed = steps, 0

    def due(self, steps: int) -> bool:
        return self._steps is not None and steps // self._steps > self._passed

    def take(self, steps: int) -> bool:
        due, self._passed = self.due(steps), steps // (self._steps or 1)
        return due


class Archivist:
    """Used by the caller's thread alone. `facts` gives what a checkpoint holds beside its tensors."""

    def __init__(
        self,
        folder: Path,
        setup: Setup,
        config: Config,
        evaluator: Evaluator | None,
        facts: Callable[[], dict[str, Any]],
    ) -> None:
        self.checkpoints = Checkpoints(folder)
        self.digest: str | None = None
        """Of the latest checkpoint's weights."""
        self._setup, self._settings, self._evaluator, self._facts = setup, config.run, evaluator, facts
        self._keeping = _Every(config.run.keep_every_steps)
        self._evaluating = _Every(config.eval.every_steps if config.eval else None)
        self._asked: dict[str, Future[Tensors]] = {}
        self._last_save, self._last_evaluated = time.monotonic(), -1

    def tick(self) -> bool:
        """Ask the learners for a snapshot if one is due, and deal with it once it comes. True if it was saved."""
        saving = time.monotonic() - self._last_save >= self._settings.checkpoint_seconds
        if not self._asked and (saving or self._keeping.due(self._steps) or self._evaluating.due(self._steps)):
            self._asked = self._ask()
        if not self._asked or not all(future.done() for future in self._asked.values()):
            return False
        snapshot, self._asked = self._snapshot({name: future.result() for name, future in self._asked.items()}), {}
        if self._keeping.take(snapshot.steps):
            self.checkpoints.keep(snapshot)
        if self._evaluating.take(snapshot.steps):
            self._evaluate(snapshot)
        if saving:
            self._save(snapshot)
        return saving

    def save_now(self, keep: bool = False, evaluate: bool = False) -> Path:
        """Write a checkpoint as soon as the learners are between updates."""
        states = {}
        for name, future in self._ask().items():
            learning = self._setup.trainers[name].learning
            while learning.is_alive() and not future.done():
                concurrent.futures.wait([future], 0.05)
            states[name] = future.result() if future.done() else learning.learner.state_dict()
        self._save(snapshot := self._snapshot(states))
        if evaluate:
            self._evaluate(snapshot)
        if self._keeping.take(snapshot.steps) or keep:
            return self.checkpoints.keep(snapshot)
        assert self.checkpoints.latest is not None
        return self.checkpoints.latest

    def evaluations(self) -> Iterator[dict[str, Any]]:
        """A line of `eval.jsonl` for each that has finished. The best one's snapshot is the best checkpoint."""
        for snapshot, scores in self._evaluator.poll() if self._evaluator else ():
            self.checkpoints.offer(snapshot, scores["return_mean"])
            yield {"steps": snapshot.steps, "updates": _updates(snapshot), **scores}

    @property
    def evaluating(self) -> bool:
        """Whether an evaluation has yet to finish."""
        return self._evaluator is not None and self._evaluator.busy

    @property
    def _steps(self) -> int:
        return self._setup.trainers[DEFAULT_POLICY].pacing.steps

    def _ask(self) -> dict[str, Future[Tensors]]:
        return {name: trainer.learning.snapshot() for name, trainer in self._setup.trainers.items()}

    def _snapshot(self, states: dict[str, Tensors]) -> Snapshot:
        return Snapshot(self._steps, states, self._facts())

    def _save(self, snapshot: Snapshot) -> None:
        # Evaluations choose the best if there are any. Otherwise the training returns do, but not a lucky few.
        judged = self._evaluator is None and snapshot.facts["episodes"] >= self._settings.return_window
        self.checkpoints.save(snapshot, snapshot.facts["return_mean"] if judged else None)
        self.digest, self._last_save = snapshot.weights_sha256(), time.monotonic()

    def _evaluate(self, snapshot: Snapshot) -> None:
        if self._evaluator is not None and _updates(snapshot) > self._last_evaluated:
            self._last_evaluated = _updates(snapshot)
            self._evaluator.submit(snapshot)


def _updates(snapshot: Snapshot) -> int:
    return int(snapshot.states[DEFAULT_POLICY]["updates"])
