"""The checkpoint format of `docs/run-folder.md`, and finding a run's newest sound file. No torch until tensors."""

import io
import json
import logging
import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import safetensors

from simmaster.config.policies import saved_settings
from simmaster.config.yaml_text import Document, dump
from simmaster.errors import ConfigError
from simmaster.files import FilePath
from simmaster.runtime.logs import find_run

if TYPE_CHECKING:
    from simmaster.policy.tensors import Tensors

FORMAT = 2
BEST = "best.safetensors"
_NUMBERED = re.compile(r"(kept|step)-(\d+)\.safetensors")
_CRC, _BLANK = re.compile(rb'(?<="crc32":")[0-9a-f]{8}'), "00000000"
_FACTS = {"steps", "seconds", "episodes", "restarts", "resumes", "returns", "return_mean", "best_return_mean"}
_FACTS |= {"spaces", "masked", "env_params", "environments", "config", "log_bytes"}
_LONGEST_HEADER = 100_000_000  # As safetensors has it.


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
            metadata = _metadata(path, io.BytesIO(data))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
        if (version := metadata["format"]) > FORMAT:
            raise ConfigError(f"{path} has format {version}, but this simmaster reads up to {FORMAT}. Upgrade it.")
        if "crc32" in metadata and metadata["crc32"] != _checksum(data):
            raise Damaged(f"{path} is damaged: its contents do not match its checksum.")
        if missing := _FACTS - metadata["run"].keys():
            raise Damaged(f"{path} is damaged: its metadata lacks {', '.join(sorted(missing))}.")
        try:
            safetensors.deserialize(data)  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise Damaged(f"{path} is damaged: {error}.") from None
        return cls(path, _from_format_1(metadata["run"], path) if version == 1 else metadata["run"], data)

    @property
    def config(self) -> dict[str, Any]:
        """As its run's `config.yaml` was then, unchecked: the code that it names may be gone."""
        return dict(Document(self.facts["config"], str(self.path)).value)

    def settings_of(self, name: str) -> dict[str, Any]:
        """One policy's whole entry in that config."""
        return saved_settings(self.config, name)

    def facts_of(self, name: str) -> dict[str, Any]:
        """One policy's `steps`, `episodes` and `returns`. With one agent they are the run's."""
        return dict(self.facts["policies"][name]) if "policies" in self.facts else self.facts

    def tensors(self, prefix: str) -> "Tensors":
        """Those whose names begin with `prefix`, without it."""
        import safetensors.torch

        found = safetensors.torch.load(self.data)
        return {name.removeprefix(prefix): tensor for name, tensor in found.items() if name.startswith(prefix)}


def encode(facts: Mapping[str, Any], tensors: "Tensors") -> bytes:
    """The bytes of a checkpoint."""
    import safetensors.torch

    data = safetensors.torch.save(tensors, {"format": str(FORMAT), "run": json.dumps(facts), "crc32": _BLANK})
    return _CRC.sub(_checksum(data).encode(), data, count=1)


def _from_format_1(facts: dict[str, Any], path: Path) -> dict[str, Any]:
    """Migrate a checkpoint's facts to format 2. Its tensors need no change."""
    config = Document(facts["config"], str(path)).value
    config["policy"]["encoding_version"] = 1
    return facts | {"config": dump(config)}


def _checksum(data: bytes) -> str:
    """Of the whole file, with zeros in the checksum's place."""
    start, end = found.span() if (found := _CRC.search(data)) else (0, 0)
    return f"{zlib.crc32(memoryview(data)[end:], zlib.crc32(data[:start] + _BLANK.encode())):08x}"


def _metadata(path: Path, file: BinaryIO) -> dict[str, Any]:
    """From the header alone."""
    try:
        length = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        metadata = json.loads(file.read(length))["__metadata__"]
        return dict(metadata, format=int(metadata["format"]), run=dict(json.loads(metadata.get("run", "{}"))))
    except (KeyError, TypeError, ValueError):
        raise Damaged(f"{path} is damaged, or is not a checkpoint of simmaster's.") from None


def newest_first(folder: Path) -> list[Path]:
    """A run's checkpoints by their steps. Among equals the best one is last."""
    found = [(int(match[2]), path) for path in folder.glob("*") if (match := _NUMBERED.fullmatch(path.name))]
    with suppress(OSError, Damaged, KeyError), (best := folder / BEST).open("rb") as file:
        found.append((_metadata(best, file)["run"]["steps"], best))
    ordered = [path for _, path in sorted(found, reverse=True)]
    return [*ordered, *(path for path in folder.glob(BEST) if path not in ordered)]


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
        raise ConfigError(
            f"{problems[0]} The run has no sound checkpoint to take its place ({len(problems)} tried). "
            "Put back a copy of one, or start anew in another run.dir."
        )
    return None


def read_checkpoint(run: FilePath, best: bool = False) -> Checkpoint:
    """The latest sound checkpoint of a run folder, or its best; or the checkpoint at that path."""
    if os.path.isfile(path := Path(run).expanduser()):  # noqa: PTH113 (Path.is_file raises on too long a name)
        return Checkpoint.read(path)
    folder = find_run(run) / "checkpoints"
    found = next(map(Checkpoint.read, folder.glob(BEST)), None) if best else read_newest(folder)
    if found is None:
        raise ConfigError(f"{run} has no {'best ' * best}checkpoint.")
    return found
