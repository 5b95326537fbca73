"""Writing files so that a crash leaves either the old one or the new one."""

import json
import os
from pathlib import Path
from typing import Any


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` whole, and return only once that is on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def to_json(value: Any, indent: int | None = None) -> bytes:
    """A line, or an indented document, of JSON."""
    return json.dumps(value, indent=indent, default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    """For what a user's hook adds to a record: arrays and tensors as numbers, and anything else as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
