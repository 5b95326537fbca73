"""`TrainerStore`: the service's optimiser states, kept on disk between jobs to outlast workers and save RAM."""

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from simmaster.service.protocol import ServiceError

_MOST_BYTES = 8 << 30
# The shell waits in the background, so that a server's only child processes are its workers.
_REMOVE_WHEN_INPUT_ENDS = """exec 3<&0; (trap '' HUP INT TERM; read -r line <&3; rm -rf -- "$1") >/dev/null 2>&1 &"""
_ANEW = "The next job for this uid begins a new trainer."


class TrainerStore:
    """Stores each trainer's optimiser state as a file, in a folder that all of a server's workers share.

    A state that is evicted for space leaves an empty file, so that its next job fails with the reason.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def take(self, name: str) -> bytes | None:
        """Remove and return a trainer's state, or None if it has none yet. Raise a `ServiceError` if evicted."""
        try:
            data = (file := self._file(name)).read_bytes()
        except FileNotFoundError:
            self._make_room()
            return None
        file.unlink()
        if not data:
            raise ServiceError(f"its trainer was dropped, with Adam's state, for lack of room on the service. {_ANEW}")
        return data

    def put(self, name: str, data: bytes) -> None:
        file = self._file(name)
        try:
            file.write_bytes(data)
        except OSError as error:
            file.unlink(missing_ok=True)
            raise ServiceError(
                f"the service cannot keep its trainer in {self._folder}: {error.strerror}. {_ANEW}"
            ) from None

    def _file(self, name: str) -> Path:
        return self._folder / hashlib.sha256(name.encode()).hexdigest()

    def _make_room(self) -> None:
        """Evict the least recently used trainers, until the rest fit in 8 GiB."""
        found = []
        for file in self._folder.iterdir():
            with suppress(FileNotFoundError):  # Another worker has just taken it.
                found.append((file.stat(), file))
        total = 0
        for status, file in sorted(found, key=lambda each: -each[0].st_mtime_ns):
            total += status.st_size
            if total > _MOST_BYTES and status.st_size:
                with suppress(FileNotFoundError):
                    os.truncate(file, 0)


@contextmanager
def temporary_store() -> Iterator[TrainerStore]:
    """Open a store in a private folder, which is removed even if this process is killed."""
    with tempfile.TemporaryDirectory(prefix="simmaster-trainers-", ignore_cleanup_errors=True) as folder:
        command = ["/bin/sh", "-c", _REMOVE_WHEN_INPUT_ENDS, "sh", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as shell:
            shell.wait()
            yield TrainerStore(Path(folder))
