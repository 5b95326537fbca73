"""`Checkpointer`: deciding when to snapshot the learners, and sending snapshots to be saved or evaluated."""

import math
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import simmaster
from simmaster.config.loading import config_tree, dump_config
from simmaster.config.schema import Config
from simmaster.config.secrets import as_saved
from simmaster.config.values import params_to_json
from simmaster.config.yaml_text import dump, undump
from simmaster.errors import RunError
from simmaster.evaluation.evaluator import Evaluator
from simmaster.learn.replayed.handle import ReplayLearnerHandle
from simmaster.policy.tensors import Tensors
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.checkpoints import Checkpoints, Digests, Snapshot
from simmaster.rundir.folder import RunFolder
from simmaster.rundir.provenance import code_digests, warn_of_changed_code
from simmaster.rundir.replay_files import ReplayFiles, most_bytes_between_checkpoints
from simmaster.rundir.trust import remember
from simmaster.runtime.best import BestTracker
from simmaster.runtime.context import RunContext
from simmaster.runtime.engine import Engine
from simmaster.runtime.live_state import Cut, LiveState
from simmaster.runtime.user_states import UserStates


class TrainedConfig(NamedTuple):
    """A checkpoint's record of what was trained: the text of `config.yaml`, and where its code came from."""

    config: str
    provenance: dict[str, Any]

    @classmethod
    def record(cls, config: Config, folder: Path, resumed: Checkpoint | None) -> "TrainedConfig":
        """Build the record for this config, and mark the run as this user's, so that they need no `--trust`."""
        # The saved config leaves out where it lies, so that the folder can move and the file can start another run.
        text = dump_config(config.model_copy(update={"run": config.run.model_copy(update={"dir": None})}))
        digests = code_digests(config_tree(config))
        provenance = {"id": secrets.token_hex(16), "folder": str(folder), "code": digests}
        remember(undump(text), provenance)
        if resumed is not None:
            warn_of_changed_code(resumed.facts["provenance"]["code"], digests)
        return cls(text, provenance)


class _Every:
    """A timer in steps: due once per multiple of `steps` passed after `start`, and never if `steps` is None."""

    def __init__(self, steps: int | None, start: int) -> None:
        self._steps, self._passed = steps, 0
        self.is_due(start)

    def is_due(self, steps: int) -> bool:
        before, self._passed = self._passed, steps // self._steps if self._steps else 0
        return self._passed > before


class _Uses(NamedTuple):
    """What a snapshot is for: the latest checkpoint, a kept one, an evaluation, or a candidate for the best."""

    save: bool
    keep: bool
    evaluate: bool
    propose: bool = False
    is_last: bool = False


class _Pending(NamedTuple):
    """A requested snapshot: futures of the learners' tensors, and everything else as it was at the request."""

    steps: int
    facts: dict[str, Any]
    user_states: dict[str, bytes]
    states: dict[str, Future[Tensors]]
    pools: dict[str, Tensors]
    uses: _Uses
    cut: Cut | None


class Checkpointer:
    """Snapshots the learners between updates and saves checkpoints, on the thread that called `train`.

    `flush_logs` is `Recorder.flush`. With `keeps_scores`, a resumed run keeps its best checkpoint's score to beat.
    A deterministic run has a `live` state, which goes into the latest checkpoints and the kept ones.
    """

    def __init__(
        self,
        context: RunContext,
        engine: Engine,
        folder: RunFolder,
        flush_logs: Callable[[], dict[str, Any]],
        user_states: UserStates,
        live: LiveState | None,
        trained: TrainedConfig,
        evaluator: Evaluator | None,
        keeps_scores: bool,
    ) -> None:
        config, progress = context.config, engine.progress
        self.checkpoints = Checkpoints(folder.locked)
        self.digests = Digests()
        self._replay_files = ReplayFiles(folder.locked, context.start.checkpoint)
        self._replayed = {name: each for name, each in engine.learners.items() if isinstance(each, ReplayLearnerHandle)}
        self._most_replay_bytes = most_bytes_between_checkpoints(
            sum(each.buffer_bytes for each in self._replayed.values())
        )
        self._context, self._engine, self._progress, self._folder = context, engine, progress, folder
        self._flush_logs, self._user_states, self._trained = flush_logs, user_states, trained
        self._live, self._evaluator = live, evaluator
        self._keeping = _Every(config.run.keep_every_steps, progress.steps)
        self._evaluating = _Every(config.eval.interval(config.run.steps) if config.eval else None, progress.steps)
        episodes = min(config.run.return_window, config.env.count) // 4
        self._best = None if config.eval else BestTracker(self.checkpoints, progress.stats, episodes)
        self._pending: _Pending | None = None
        self._last_save = time.monotonic()
        self._last_evaluated = self._batches_at_resume = self._last_proposed = -1
        if (resumed := context.start.checkpoint) is not None:
            self.checkpoints.resume_from(resumed, keeps_scores)
            self._batches_at_resume = progress.batches
            self._last_save = -math.inf  # This puts a new config on record as soon as it has been used.
            self._note_digests(Snapshot(0, {name: each.snapshot_now() for name, each in engine.learners.items()}, {}))
            if keeps_scores and config.eval and (last := folder.last_evaluation()):
                self._last_evaluated = last["updates"]

    @property
    def worth_saving(self) -> bool:
        """False from a resume until the next batch, so that a job that keeps failing deletes no old checkpoint."""
        return self._progress.batches > self._batches_at_resume

    def tick(self) -> bool:
        """Request a snapshot if one is due and process any that is ready. Return True after a periodic save."""
        steps, updates = self._progress.steps, self._progress.updates
        if self._best is not None:
            self._best.review(updates)
        if self._pending is None and self.worth_saving:
            for name in self._replayed:
                self._write_replay(name, math.inf)
            save = time.monotonic() - self._last_save >= self._context.config.run.checkpoint_seconds
            save |= self._replay_files.recent_bytes >= self._most_replay_bytes
            propose = self._best is not None and updates > self._last_proposed and self._best.wants_candidate
            if any(uses := _Uses(save, self._keeping.is_due(steps), self._evaluating.is_due(steps), propose)):
                self._pending = self._request(uses)
        if (pending := self._pending) is None or not all(future.done() for future in pending.states.values()):
            return False
        self._pending = None
        self._complete(pending)
        return pending.uses.save

    def save_now(self, keep: bool = False, evaluate: bool = False, is_last: bool = False) -> Path:
        """Write a checkpoint as soon as the learners are between updates, and return its path."""
        if (earlier := self._pending) is not None:
            self._pending = None
            self._complete(earlier)
            del earlier  # Its snapshot would otherwise stay in RAM beside the next one.
        keep = self._keeping.is_due(self._progress.steps) or keep
        path = self._complete(self._request(_Uses(True, keep, evaluate, is_last=is_last)))
        assert path is not None
        return path

    def _request(self, uses: _Uses) -> _Pending:
        self._user_states.note_callbacks()
        if self._live is None or self._progress.why_inexact or not (uses.save or uses.keep):
            return self._begin(uses)
        if self._user_states.has_lost_master:
            raise RunError("the run could not go on exactly without the master's state")
        # This thread waits meanwhile, so that the logs and all the counters are of one moment.
        if (pending := self._engine.between_steps(partial(self._begin, uses, self._live))) is None:
            raise RunError("the master is stuck in the middle of a step, from which the run could not go on exactly")
        return pending

    def _begin(self, uses: _Uses, live: LiveState | None = None) -> _Pending:
        user_states, facts = self._user_states.collect(), self._facts()
        states = {name: learner.snapshot() for name, learner in self._engine.learners.items()}
        cut = live.cut() if live and not self._progress.why_inexact else None
        # The steps are read last, so that nothing in the logs or the weights lies beyond them.
        return _Pending(self._progress.steps, facts, user_states, states, self._progress.self_play_pools(), uses, cut)

    def _complete(self, pending: _Pending) -> Path | None:
        """Wait for a snapshot, then save or evaluate it as requested. Return the kept or latest path, if written."""
        live = self._live.complete(pending.cut) if self._live and pending.cut else None
        states = {name: self._await(name, each) | pending.pools.get(name, {}) for name, each in pending.states.items()}
        facts = pending.facts | self._replay_facts(states)
        snapshot, uses, path = Snapshot(pending.steps, states, facts, pending.user_states, live), pending.uses, None
        self._folder.sync_logs()
        if uses.save:
            self.checkpoints.save(snapshot, self._last_score(snapshot) if uses.is_last else None)
            path, self._last_save = self.checkpoints.latest, time.monotonic()
            self._note_digests(snapshot)
            self._replay_files.delete_unneeded()
            self._folder.write_config(pending.facts["config"])
        if uses.propose and self._best is not None:
            self._last_proposed = snapshot.updates
            self._best.propose(snapshot)
        if uses.evaluate and self._evaluator and snapshot.updates > self._last_evaluated:
            self._last_evaluated = snapshot.updates
            self._evaluator.submit(replace(snapshot, live=None))
        return self.checkpoints.keep(snapshot) if uses.keep else path

    def _replay_facts(self, states: Mapping[str, Tensors]) -> dict[str, Any]:
        """Write what is unsaved of the replay buffers as they were in these states, and list the files of each."""
        listings = {}
        for name in self._replayed:
            self._write_replay(name, int(states[name]["replay.end"]))
            listings[name] = self._replay_files.listing(name, int(states[name]["replay.size"]))
        return {"replay": listings} if listings else {}

    def _write_replay(self, name: str, end: float) -> None:
        while part := self._replayed[name].take_part(end):
            self._replay_files.write(name, part)

    def _await(self, name: str, future: Future[Tensors]) -> Tensors:
        """Wait for one learner's state and return it. If its thread has ended or is stuck, copy it directly."""
        learner = self._engine.learners[name]
        self._engine.watchdog.wait(learner.thread, future.done)
        return future.result() if future.done() else learner.snapshot_now()

    def _last_score(self, snapshot: Snapshot) -> float | None:
        """Accept or reject any candidate for best checkpoint, and return the final snapshot's mean training return.

        Return None if evaluations choose the best checkpoint, or if fewer than `run.return_window` episodes count.
        """
        if self._best is None:
            return None
        self._best.review(snapshot.updates, is_last_chance=True)
        is_full = len(snapshot.facts["returns"]) >= self._context.config.run.return_window
        return float(snapshot.facts["return_mean"]) if is_full else None

    def _note_digests(self, snapshot: Snapshot) -> None:
        each = {name: snapshot.weights_sha256([name]) for name in snapshot.states if self._context.mapping.several}
        self.digests = Digests(snapshot.weights_sha256(snapshot.states), each)

    def _facts(self) -> dict[str, Any]:
        context = self._context
        return {
            **self._flush_logs(),
            "resumes": context.start.resumes,
            **({"why_inexact": self._progress.why_inexact} if self._live else {}),
            "spaces": {name: spaces.describe() for name, spaces in context.mapping.spaces.items()},
            "masked": {name: self._progress.masked(name) for name in context.mapping.spaces},
            "environments": context.environments,
            "env_params": params_to_json(as_saved(self._engine.driver.env_params or context.start.env_params)),
            **self._trained_config()._asdict(),
            "simmaster": simmaster.__version__,
        }

    def _trained_config(self) -> TrainedConfig:
        """Return the config to save. Until a resumed run takes a step, that is its old one with the new `eval`."""
        if (resumed := self._context.start.checkpoint) is None or self._engine.has_stepped:
            return self._trained
        evaluation, before = undump(self._trained.config)["eval"], resumed.config
        text = resumed.facts["config"] if evaluation == before["eval"] else dump(before | {"eval": evaluation})
        return TrainedConfig(text, resumed.facts["provenance"])
