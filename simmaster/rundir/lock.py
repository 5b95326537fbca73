"""Creating a run folder and locking it, so that only one run uses it."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from simmaster.errors import ConfigError
from simmaster.rundir.logs import LOGS

_LOCK = ".lock"
_LONGEST_PATH = 1024  # MAXPATHLEN on macOS.


class LockedFolder:
    """A run folder that this process has locked. It stays the same folder if it is renamed or moved."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @property
    def pinned(self) -> Path:
        """The path to write through. Read it for each write, since on macOS it is only where the folder is now."""
        if hasattr(fcntl, "F_GETPATH"):
            return Path(os.fsdecode(fcntl.fcntl(self._descriptor, fcntl.F_GETPATH, bytes(_LONGEST_PATH)).rstrip(b"\0")))
        return Path(f"/proc/self/fd/{self._descriptor}")

    @property
    def path(self) -> Path:
        """The folder's current path, to show to the user."""
        return self.pinned.resolve()


@contextmanager
def lock_folder(folder: str, must_be_new: bool, key: str = "run.dir") -> Iterator[LockedFolder]:
    """Create and lock a run folder for the block. If it `must_be_new`, a number may be added to its name.

    Errors call it `key`. Folders that were made for it are removed again if nothing was written there.
    """
    with ExitStack() as resources:
        path = check_writable(folder, key)
        try:
            resources.callback(_remove_if_empty, [parent for parent in path.parents if not parent.exists()])
            path = _make(path, resources, must_be_new)
            resources.callback(os.close, descriptor := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            _lock(locked := LockedFolder(descriptor), resources, key)
        except OSError as error:
            raise ConfigError(f"cannot create {path}: {error.strerror}. Set another {key}.") from None
        yield locked


def check_writable(folder: str, key: str = "run.dir") -> Path:
    """Return the absolute path of a `run.dir`, or refuse it if a run could not be written there."""
    path = Path(folder).expanduser().absolute()
    nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not nearest.is_dir():
        raise ConfigError(f"{key} is {folder}, but {'that' if nearest == path else nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise ConfigError(f"{key} is {folder}, but {nearest} is not writable.")
    return path


def _make(stem: Path, resources: ExitStack, must_be_new: bool) -> Path:
    for attempt in itertools.count(1):
        path = stem if attempt == 1 else stem.with_name(f"{stem.name}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if must_be_new:
                continue
        else:
            resources.callback(_remove_if_unused, path, path.stat())
        break
    return path


def _lock(folder: LockedFolder, resources: ExitStack, key: str) -> None:
    """Take an OS file lock on the folder, which is released even if this process is killed."""
    is_new = not os.path.lexists(file := folder.pinned / _LOCK)
    try:
        resources.enter_context(filelock.FileLock(file, blocking=False, fallback_to_soft=False))
    except filelock.Timeout:
        raise ConfigError(
            f"{key} is {folder.path}, which another run is using. Stop that one, or choose another."
        ) from None
    except (OSError, NotImplementedError) as error:
        if is_new:
            _remove_unused_lock(folder)
        raise ConfigError(
            f"{key} is {folder.path}, which cannot be locked ({error}), so two runs could overwrite each other "
            "there. Choose a folder on a file system that has locks."
        ) from None
    if is_new:
        resources.callback(_remove_unused_lock, folder)


def _remove_unused_lock(folder: LockedFolder) -> None:
    if not os.path.lexists(folder.pinned / LOGS[0]):
        with suppress(OSError):
            (folder.pinned / _LOCK).unlink()


def _remove_if_unused(path: Path, made: os.stat_result) -> None:
    """Remove the folder that was `made` if it is empty, but not another that has taken its name."""
    with suppress(OSError):
        if os.path.samestat(path.stat(), made):
            path.rmdir()


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
