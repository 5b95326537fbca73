"""Checkpoints: one safetensors file each. `docs/run-folder.md` gives the format."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from simmaster.files import write_atomically
from simmaster.policy.tensors import Tensors

FORMAT = 1
_LATEST_KEPT = 3


class Checkpoints:
    """Keeps the latest few, and the one with the best score."""

    def __init__(self, folder: Path) -> None:
        self.latest: Path | None = None
        self._folder = folder
        self._best: float | None = None

    def save(self, states: Mapping[str, Tensors], steps: int, score: float | None, facts: Mapping[str, Any]) -> None:
        """Write the learners' `states`, by policy name. `facts` is the rest of what a run needs to carry on.

        Until there is a `score` to judge by, the latest is the best.
        """
        is_best = self._best is None or (score is not None and score > self._best)
        if is_best:
            self._best = score
        run = {"steps": steps, "best_return_mean": self._best, **facts}
        data = safetensors.torch.save(_flatten(states), {"format": str(FORMAT), "run": json.dumps(run)})
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"step-{steps:012}.safetensors"
        write_atomically(path, data)
        self.latest = path
        if is_best:
            write_atomically(self._folder / "best.safetensors", data)
        for old in sorted(self._folder.glob("step-*.safetensors"))[:-_LATEST_KEPT]:
            old.unlink()


def weights_sha256(states: Mapping[str, Tensors]) -> str:
    """A digest of every policy's weights and statistics, leaving out the optimisers."""
    digest = hashlib.sha256()
    for name, tensor in sorted(_flatten(states).items()):
        if name.rpartition("/")[2].startswith("policy."):
            digest.update(name.encode())
            digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def _flatten(states: Mapping[str, Tensors]) -> Tensors:
    return {f"{policy}/{name}": tensor for policy, state in states.items() for name, tensor in state.items()}
