"""Finding a run folder, and reading its logs."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from simmaster.errors import ConfigError, nearest
from simmaster.files import FilePath

LOGS = ("metrics.jsonl", "episodes.jsonl", "eval.jsonl", "restarts.jsonl")  # Every run has the first two.


def find_run(run: FilePath) -> Path:
    """Return the path of a run folder, or raise a `ConfigError` with a hint if it holds no run."""
    path = Path(run).expanduser()
    if _holds_run(path):
        return path
    with suppress(OSError):
        if inside := sorted(filter(_holds_run, path.glob("*")), key=os.path.getmtime):
            raise ConfigError(f"{run} is a folder of runs. Name one, such as {inside[-1]}.")
    others = [str(other) for other in (*path.parent.glob("*"), *Path("runs").glob("*")) if _holds_run(other)]
    hint = f" Did you mean {match}?" if (match := nearest(str(path), others)) else ""
    problem = "is not a run folder" if os.path.lexists(path) else "does not exist"
    raise ConfigError(f"{run} {problem}.{hint}")


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records in a `.jsonl` file. A last line that is still being written is left out."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    record = json.loads(line)
                except ValueError:
                    record = None
                if isinstance(record, dict):
                    yield record
                elif line.endswith(b"\n") and line.strip():
                    raise ConfigError(f"{path}, line {number}: this is not a JSON object.")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None


def _holds_run(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in ("metrics.jsonl", "checkpoints"))
