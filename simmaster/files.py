"""Writing files safely: atomic replacement, JSON, and the output files that users ask for."""

import fcntl
import itertools
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from simmaster.errors import ConfigError, RunError

FilePath = str | os.PathLike[str]


def sync(descriptor: int) -> None:
    """Return once an open file or folder is on the drive. On macOS, `fsync` would leave it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # Some file systems have only `fsync`, as SMB does.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    """Atomically replace `path` with the concatenated `pieces`, and return once they are synced to disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            sync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        sync(folder)
    finally:
        os.close(folder)


def unused_name(path: Path) -> Path:
    """Return `path`, or if that is taken the first free one of `name-2.suffix`, `name-3.suffix` and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def shortened(path: Path) -> Path:
    """Return a path for showing: relative to the working folder, if it lies under that."""
    with suppress(OSError, ValueError):
        return path.relative_to(Path.cwd())
    return path


def to_json(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, default=_plain).encode() + b"\n"


def as_strict_json(value: Any) -> Any:
    """Return a value as data that any JSON parser can read. NaN and the infinities, which JSON lacks, become text."""
    return json.loads(to_json(value), parse_constant=str)


def _plain(value: Any) -> Any:
    """Convert what JSON cannot hold: arrays and tensors to lists, and anything else to text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def check_output(file: FilePath, suffixes: Collection[str] = ()) -> Path:
    """Return an output file's absolute path, or refuse it before any work is done if it cannot be written."""
    path = Path(file).expanduser().absolute()  # The user's code may change the working folder before it is written.
    if suffixes and path.suffix.lower() not in suffixes:
        raise ConfigError(f"{file} must end in {' or '.join(suffixes)}.")
    if os.path.isdir(path) or os.fspath(file).endswith("/"):  # noqa: PTH112
        raise ConfigError(f"{file} is a folder. Name a file.")
    folder = next(parent for parent in path.parents if os.path.lexists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write {file}: {folder} is not a folder that you may write to.")
    return path


def write_output(path: Path, data: bytes) -> None:
    """Write a file that the user asked for, making its folders."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # A pipe or a device is written to, never replaced.
            path.write_bytes(data)
        else:
            write_atomically(path.resolve(), data)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}.") from None


@contextmanager
def working_folder_kept() -> Iterator[None]:
    """Restore the current working directory when the block ends, in case the user's code has changed it."""
    descriptor = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))  # Linux's O_PATH needs no permission to read it.
    try:
        yield
    finally:
        os.fchdir(descriptor)
        os.close(descriptor)
