"""Writing checkpoints, and choosing which to keep."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from simmaster.files import write_atomically
from simmaster.policy.tensors import Tensors
from simmaster.runtime.checkpoint_file import BEST, Checkpoint, Damaged, encode, newest_first

_LATEST_KEPT = 3
_log = logging.getLogger("simmaster")


@dataclass(frozen=True)
class Snapshot:
    """A run between two updates."""

    steps: int
    states: Mapping[str, Tensors]
    """The learners', by policy name."""
    facts: Mapping[str, Any]
    """The rest of what a run needs to carry on."""

    def weights(self, name: str) -> Tensors:
        """One policy's weights and statistics, as its `state_dict` names them."""
        return {key.removeprefix("policy."): t for key, t in self.states[name].items() if key.startswith("policy.")}

    @property
    def updates(self) -> int:
        """Over all its policies."""
        return sum(int(state["updates"]) for state in self.states.values())

    def weights_sha256(self, names: Iterable[str]) -> str:
        """A digest of these policies' weights and statistics."""
        digest = hashlib.sha256()
        for name in sorted(names):
            for key, tensor in sorted(self.weights(name).items()):
                digest.update(f"{name}/policy.{key}".encode())
                digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


class Checkpoints:
    """Keeps the latest few, the one with the best score, and any that it is told to."""

    def __init__(self, folder: Path) -> None:
        self.latest: Path | None = None
        self._folder = folder
        self._best: float | None = None

    def carry_on(self, resumed: Checkpoint, same_measure: bool) -> None:
        """Set aside the newer ones, which are damaged, and take up the best score unless it is measured anew."""
        for path in newest_first(self._folder):
            if path == resumed.path:
                break
            path.rename(path.with_name(f"damaged-{path.name}"))
        if not any(self._folder.glob("step-*")):
            _log.warning("the run has no step-* checkpoint left, so it resumes from %s.", resumed.path.name)
        for partial in self._folder.glob(".*.partial"):
            _log.warning("the run ended while it was saving a checkpoint, so it resumes from %s.", resumed.path.name)
            partial.unlink()
        if not (path := self._folder / BEST).exists():
            return
        try:
            best = Checkpoint.read(path).facts
        except Damaged as problem:
            _log.warning("%s The best checkpoint is chosen anew from here on.", problem)
            return
        if same_measure:
            self._best = best["best_return_mean"]
        elif best["best_return_mean"] is not None:
            kept = self._folder / f"former-best-{best['steps']:012}.safetensors"
            path.rename(kept)
            _log.warning("scores are measured differently from here on, so the best so far is now %s.", kept.name)

    def save(self, snapshot: Snapshot, score: float | None) -> None:
        """Write the latest checkpoint. Until there is a `score` to judge by, that is the best too."""
        is_best = self._best is None if score is None else self._beats(score)
        data = self._encode(snapshot)
        self.latest = self._write(f"step-{snapshot.steps:012}", data)
        if is_best:
            self._write("best", data)
        for old in sorted(self._folder.glob("step-*.safetensors"))[:-_LATEST_KEPT]:
            old.unlink()

    def offer(self, snapshot: Snapshot, score: float) -> None:
        """Make it the best checkpoint, if no score so far is higher."""
        if self._beats(score):
            self._write("best", self._encode(snapshot))

    def keep(self, snapshot: Snapshot) -> Path:
        """Write a checkpoint that is never deleted."""
        return self._write(f"kept-{snapshot.steps:012}", self._encode(snapshot))

    def _beats(self, score: float) -> bool:
        """A tie goes to the later weights."""
        self._best = score if self._best is None else max(score, self._best)
        return score == self._best

    def _encode(self, snapshot: Snapshot) -> bytes:
        run = {"steps": snapshot.steps, "best_return_mean": self._best, **snapshot.facts}
        tensors = {f"{name}/{key}": tensor for name, state in snapshot.states.items() for key, tensor in state.items()}
        return encode(run, tensors)

    def _write(self, stem: str, data: bytes) -> Path:
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{stem}.safetensors"
        write_atomically(path, data)
        return path
