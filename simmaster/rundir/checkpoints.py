"""`Checkpoints`: managing the files in a run's `checkpoints/` folder: the latest few, the best and permanent ones."""

import hashlib
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from simmaster.files import unused_name
from simmaster.policy.tensors import Tensors
from simmaster.rundir.checkpoint_file import (
    BEST,
    LATEST_KEPT,
    LIVE_STATE,
    Checkpoint,
    Damaged,
    newest_first,
    write_checkpoint,
)
from simmaster.rundir.lock import LockedFolder

_CANDIDATE = ".candidate.safetensors"
_UNFINISHED = re.compile(r"\.((step|kept)-\d+|best|\.candidate)\.safetensors\.partial")
_log = logging.getLogger("simmaster")


class Digests(NamedTuple):
    """The SHA-256 of a checkpoint's weights: of them all, and of each policy's if there are several agents."""

    whole: str | None = None
    by_policy: Mapping[str, str] = {}


@dataclass(frozen=True)
class Snapshot:
    """A run's state between two updates, in RAM: each policy's learner state in `states`, and metadata in `facts`."""

    steps: int
    states: Mapping[str, Tensors]
    facts: Mapping[str, Any]
    user_states: Mapping[str, bytes] = field(default_factory=dict)
    live: bytes | None = None
    """What an exact run needs besides, to go on as if it had never stopped."""

    def weights(self, name: str) -> Tensors:
        """Return one policy's weights and statistics, as its `state_dict` names them."""
        return {key.removeprefix("policy."): t for key, t in self.states[name].items() if key.startswith("policy.")}

    @property
    def updates(self) -> int:
        return sum(int(state["updates"]) for state in self.states.values())

    def weights_sha256(self, names: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for name in sorted(names):
            for key, tensor in sorted(self.weights(name).items()):
                digest.update(f"{name}/policy.{key}".encode())
                digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


class Checkpoints:
    """Writes a run's checkpoints, retaining the latest few, the best and those from `keep`. It deletes only its own."""

    def __init__(self, run: LockedFolder) -> None:
        self.best_score: float | None = None
        self._run = run
        self._rotation: list[str] = []  # The `step-*` files that this run has written, the oldest first.
        self._latest: str | None = None
        self._candidate_score: float | None = None

    @property
    def latest(self) -> Path | None:
        """The checkpoint that a resume would start from."""
        return None if self._latest is None else self._shown(self._latest)

    def resume_from(self, resumed: Checkpoint, scores_are_comparable: bool) -> None:
        """Set aside the damaged checkpoints newer than `resumed`. With `scores_are_comparable`, keep the best score."""
        self._latest, self._rotation = resumed.path.name, list(resumed.facts["rotation"])
        for path in newest_first(self._folder):
            if path.name == self._latest:
                break
            path.rename(unused_name(path.with_name(f"damaged-{path.name}")))
        self._rotation = [path.name for path in sorted(self._folder.glob("step-*")) if path.name in self._rotation]
        if not self._rotation:
            _log.warning("the run has no step-* checkpoint left, so it resumes from %s.", self._latest)
        self.withdraw_candidate()
        for path in [path for path in self._folder.iterdir() if _UNFINISHED.fullmatch(path.name)]:
            _log.warning("the run ended while it was saving a checkpoint, so it resumes from %s.", self._latest)
            path.unlink()
        if not (path := self._folder / BEST).exists():
            return
        try:
            best = Checkpoint.read(self._shown(BEST)).facts
        except Damaged as problem:
            _log.warning("%s The best checkpoint is chosen anew from here on.", problem)
            path.rename(unused_name(path.with_name(f"damaged-{BEST}")))
            return
        if scores_are_comparable:
            self.best_score = best["best_return_mean"]
        elif best["best_return_mean"] is not None:
            kept = path.rename(unused_name(self._folder / f"former-best-{best['steps']:012}.safetensors"))
            _log.warning("scores are measured differently from here on, so the best so far is now %s.", kept.name)

    def save(self, snapshot: Snapshot, score: float | None) -> None:
        """Write the latest checkpoint and delete old ones. It is the best too if `score` wins or none has a score."""
        is_best = self.best_score is None if score is None else self.would_beat(score)
        self.best_score = score if is_best else self.best_score
        name = f"step-{snapshot.steps:012}.safetensors"
        self._rotation = [*(each for each in self._rotation if each != name), name]
        self._write(name, snapshot, self.best_score)
        self._latest = name
        if is_best:
            self._write(BEST, snapshot, self.best_score)
        while len(self._rotation) > LATEST_KEPT:
            (self._folder / self._rotation.pop(0)).unlink(missing_ok=True)

    def keep(self, snapshot: Snapshot) -> Path:
        """Write a checkpoint that is never deleted."""
        self._write(name := f"kept-{snapshot.steps:012}.safetensors", snapshot, self.best_score)
        return self._shown(name)

    def would_beat(self, score: float) -> bool:
        """Return whether `score` is at least the best score so far, or there is none yet."""
        return self.best_score is None or score >= self.best_score

    def offer(self, snapshot: Snapshot, score: float) -> None:
        """Write a snapshot as the best checkpoint, if no score so far is higher."""
        if self.would_beat(score):
            self.best_score = score
            self._write(BEST, snapshot, score)

    def propose(self, snapshot: Snapshot, score: float) -> None:
        """Write a snapshot to a temporary file, which `accept_candidate` can later make the best checkpoint."""
        self._write(_CANDIDATE, snapshot, score)
        self._candidate_score = score

    def accept_candidate(self) -> None:
        """Make the proposed snapshot the best checkpoint, unless a higher score has been saved meanwhile."""
        if self._candidate_score is not None and self.would_beat(self._candidate_score):
            (self._folder / _CANDIDATE).replace(self._folder / BEST)
            self.best_score = self._candidate_score
        self.withdraw_candidate()

    def withdraw_candidate(self) -> None:
        self._candidate_score = None
        (self._folder / _CANDIDATE).unlink(missing_ok=True)

    @property
    def _folder(self) -> Path:
        return self._run.pinned / "checkpoints"

    def _write(self, name: str, snapshot: Snapshot, best: float | None) -> None:
        facts = {"steps": snapshot.steps, "best_return_mean": best, "rotation": self._rotation, **snapshot.facts}
        tensors = {f"{policy}/{key}": t for policy, state in snapshot.states.items() for key, t in state.items()}
        if snapshot.live is not None and name not in (BEST, _CANDIDATE):
            tensors[LIVE_STATE], facts["has_live_state"] = torch.tensor(np.frombuffer(snapshot.live, np.uint8)), True
        self._folder.mkdir(exist_ok=True)
        write_checkpoint(self._folder / name, facts, tensors, snapshot.user_states)

    def _shown(self, name: str) -> Path:
        return self._run.path / "checkpoints" / name
