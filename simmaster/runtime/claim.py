"""Taking a run folder for one run's sole use. No torch."""

import itertools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from simmaster.errors import ConfigError
from simmaster.runtime.logs import LOGS

_LOCK = ".lock"


@contextmanager
def claim(folder: str | None, name: str) -> Iterator[Path]:
    """The folder, locked until the block or the process ends. By default it is a new `runs/<name>-<time>`.

    Folders that were made for it are removed again if nothing was written there.
    """
    with ExitStack() as resources:
        path = writable(folder or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        try:
            resources.callback(_remove_if_empty, [parent for parent in path.parents if not parent.exists()])
            path = _make(path, resources, must_be_new=folder is None)
            _lock(path, resources)
        except OSError as error:
            raise ConfigError(f"cannot create {error.filename}: {error.strerror}. Set another run.dir.") from None
        yield path


def writable(folder: str) -> Path:
    """The whole path of a `run.dir`, unless a run could not be written there."""
    path = Path(folder).expanduser().absolute()
    nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not nearest.is_dir():
        raise ConfigError(f"run.dir is {folder}, but {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise ConfigError(f"run.dir is {folder}, but {nearest} is not writable.")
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
            resources.callback(_remove_if_empty, [path])
        break
    return path


def _lock(path: Path, resources: ExitStack) -> None:
    """The kernel holds it, so it goes when its holder does, however that happens."""
    lock = filelock.FileLock(path / _LOCK, blocking=False, fallback_to_soft=False)
    try:
        resources.enter_context(lock)
    except filelock.Timeout:
        raise ConfigError(f"run.dir is {path}, which another run is using. Stop that one, or choose another.") from None
    except (OSError, NotImplementedError) as error:
        if not (path / _LOCK).exists():
            raise
        logging.getLogger("simmaster").warning("%s cannot be locked (%s). Start no other run there.", path, error)
    resources.callback(_remove_unused_lock, path)


def _remove_unused_lock(path: Path) -> None:
    if not os.path.lexists(path / LOGS[0]):
        with suppress(OSError):
            (path / _LOCK).unlink()


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
