"""Reading checkpoints, and finding a run's newest sound one. No torch. `docs/run-folder.md` gives the format."""

import json
import logging
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from simmaster.config.yaml_text import Document
from simmaster.errors import ConfigError

if TYPE_CHECKING:
    from simmaster.policy.tensors import Tensors

FORMAT = 1
BEST = "best.safetensors"
_NUMBERED = re.compile(r"(kept|step)-(\d+)\.safetensors")


class Damaged(ConfigError):
    """A file is not a whole checkpoint, although an earlier one may be."""


@dataclass(frozen=True)
class Checkpoint:
    """One file, read whole: its run may go on, and delete it."""

    path: Path
    facts: dict[str, Any]
    data: bytes = field(repr=False)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Raises `Damaged`, or for a later release's format a plain `ConfigError`."""
        try:
            data = path.read_bytes()
            tensors = {name: entry["data"] for name, entry in safetensors.deserialize(data)}  # type: ignore[no-untyped-call]
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
        except safetensors.SafetensorError as error:
            raise Damaged(f"{path} is damaged, or is no checkpoint: {error}.") from None
        try:
            metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
            version = int(metadata["format"])
            sound = version > FORMAT or metadata.get("crc32") in (None, checksum(metadata["run"], tensors))
        except (KeyError, TypeError, ValueError):
            raise Damaged(f"{path} is not a checkpoint of simmaster's.") from None
        if version > FORMAT:
            raise ConfigError(f"{path} has format {version}, but this simmaster reads up to {FORMAT}. Upgrade it.")
        if not sound:
            raise Damaged(f"{path} is damaged: its contents do not match its checksum.")
        return cls(path, json.loads(metadata["run"]), data)

    @property
    def config(self) -> dict[str, Any]:
        """As its run's `config.yaml` was then, unchecked: the code that it names may be gone."""
        return dict(Document(self.facts["config"], str(self.path)).value)

    def tensors(self, prefix: str) -> "Tensors":
        """Those whose names begin with `prefix`, without it."""
        import safetensors.torch

        found = safetensors.torch.load(self.data)
        return {name.removeprefix(prefix): tensor for name, tensor in found.items() if name.startswith(prefix)}


def checksum(facts: str, tensors: Mapping[str, Any]) -> str:
    """Of the facts' text, and then of each tensor's bytes in the order of their names."""
    crc = zlib.crc32(facts.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name], crc)
    return str(crc)


def newest_first(folder: Path) -> list[Path]:
    """A run's checkpoints by their steps, and last the best one, whose name does not tell."""
    numbered = [(int(match[2]), path) for path in folder.glob("*") if (match := _NUMBERED.fullmatch(path.name))]
    return [*(path for _, path in sorted(numbered, reverse=True)), *folder.glob(BEST)]


def read_newest(folder: Path) -> Checkpoint | None:
    """The newest sound one, with a warning for each that it passes over. None if there are none, sound or not."""
    problems = []
    for path in newest_first(folder):
        try:
            checkpoint = Checkpoint.read(path)
        except Damaged as problem:
            problems.append(str(problem))
        else:
            for text in problems:
                logging.getLogger("simmaster").warning("%s Using %s in its place.", text, path.name)
            return checkpoint
    if problems:
        raise ConfigError(f"{problems[0]} The run has no sound checkpoint to take its place.")
    return None
