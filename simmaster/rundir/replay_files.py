"""The files in a run's `replay/` folder, which hold its replay buffers a part at a time (see `docs/run-folder.md`).

A file never changes, and its name has its checksum. Each checkpoint lists the files that its buffers are made of.
"""

import logging
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import safetensors.numpy

from simmaster.errors import ConfigError
from simmaster.files import write_atomically
from simmaster.replay.buffer import SavedPart
from simmaster.replay.parts import PART_BYTES, Part
from simmaster.rundir.checkpoint_file import Checkpoint, facts_of_latest
from simmaster.rundir.lock import LockedFolder
from simmaster.spaces.layout import Arrays

FOLDER = "replay"
_NAME = re.compile(r"[\w-]+-(?P<first>\d{12})-(?P<end>\d{12})-(?P<crc>[0-9a-f]{8})\.safetensors")


class ReplayFiles:
    """Writes parts into the folder of a `run`, and deletes those that no checkpoint needs. It deletes only its own."""

    def __init__(self, run: LockedFolder, resumed: Checkpoint | None) -> None:
        self._run = run
        self.recent_bytes = 0
        """What it has written since it last deleted files."""
        saved: Mapping[str, list[str]] = resumed.facts.get("replay", {}) if resumed else {}
        self._names = {
            policy: [name for name in names if _exists(self._folder, name)] for policy, names in saved.items()
        }

    def write(self, policy: str, part: Part) -> None:
        data, names = safetensors.numpy.save(part.arrays), self._names.setdefault(policy, [])
        name = f"{policy}-{part.first:012}-{part.end:012}-{zlib.crc32(data):08x}.safetensors"
        self._folder.mkdir(exist_ok=True)
        write_atomically(self._folder / name, data)
        self.recent_bytes += len(data)
        names[max(0, len(names) - part.replaces) :] = [name]

    def listing(self, policy: str, size: int) -> list[str]:
        """Return the files that hold a policy's last `size` steps, the oldest first, and forget the earlier ones."""
        names = self._names.setdefault(policy, [])
        surplus = sum(map(_steps_in, names)) - size
        while names and _steps_in(names[0]) <= surplus:
            surplus -= _steps_in(names.pop(0))
        return list(names)

    def delete_unneeded(self) -> None:
        """Delete the files, finished or not, that neither the buffers nor the latest few checkpoints are made of."""
        self.recent_bytes = 0
        if not self._folder.is_dir():
            return
        listings = [self._names, *(facts.get("replay", {}) for facts in facts_of_latest(self._run.pinned))]
        needed = {name for listing in listings for names in listing.values() for name in names}
        for path in self._folder.iterdir():
            if path.name not in needed and _NAME.fullmatch(path.name.removeprefix(".").removesuffix(".partial")):
                path.unlink()

    @property
    def _folder(self) -> Path:
        return self._run.pinned / FOLDER


def saved_parts(checkpoint: Checkpoint, policy: str) -> list[SavedPart | None]:
    """Return the parts of a policy's replay buffer at a checkpoint, with None and a warning for any that are gone.

    Reading a damaged one is a `ConfigError`.
    """
    folder, names = checkpoint.path.parents[1] / FOLDER, checkpoint.facts.get("replay", {}).get(policy, [])
    if missing := [name for name in names if not _exists(folder, name)]:
        logging.getLogger("simmaster").warning(
            "%s%s is missing, so the replay buffer goes on without %s of its steps.",
            folder / missing[0],
            f", with {len(missing) - 1} more," if len(missing) > 1 else "",
            f"{sum(map(_steps_in, missing)):,}",
        )
    return [None if name in missing else SavedPart(_steps_in(name), partial(_read, folder / name)) for name in names]


def most_bytes_between_checkpoints(buffer_bytes: int) -> int:
    """Return how much a run may write before it must save a checkpoint, which lets it delete older files."""
    return max(8 * PART_BYTES, buffer_bytes // 8)


def bytes_on_disk(run: Path) -> int:
    return sum(path.stat().st_size for path in (run / FOLDER).glob("*.safetensors"))


def _exists(folder: Path, name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and (folder / name).exists()


def _steps_in(name: str) -> int:
    found = _NAME.fullmatch(name)
    return int(found["end"]) - int(found["first"]) if found else 0


def _read(path: Path) -> Arrays:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    if not path.stem.endswith(f"{zlib.crc32(data):08x}"):
        raise ConfigError(
            f"{path} is damaged: its contents do not match its checksum. "
            f"Put back a copy, or delete it to resume without its {_steps_in(path.name):,} steps."
        )
    return safetensors.numpy.load(data)
