"""Finding a run folder, and reading its logs."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from simmaster.errors import ConfigError, nearest
from simmaster.files import FilePath

LOGS = ("metrics.jsonl", "episodes.jsonl", "eval.jsonl", "restarts.jsonl")  # Every run has the first two.
_LONGEST_LINE = 1 << 18


def find_run(run: FilePath, if_several: str | None = None) -> Path:
    """Return the path of a run folder, or raise a `ConfigError` with a hint if it holds no run.

    `if_several` replaces the hint for a folder of runs.
    """
    path = Path(run).expanduser()
    if _holds_run(path):
        return path
    with suppress(OSError):
        if inside := sorted(filter(_holds_run, path.glob("*")), key=os.path.getmtime):
            advice = if_several or f"Name one, such as {inside[-1]}."
            raise ConfigError(f"{run} is a folder of runs. {advice}")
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


def last_record(path: Path) -> dict[str, Any] | None:
    """Return the last whole record of a `.jsonl` file without reading it all, or None if there is none."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
        return dict(json.loads(file.read().rpartition(b"\n")[0].rpartition(b"\n")[2]))
    return None


def read_summary(run: Path) -> dict[str, Any]:
    """Return a run's `summary.json`, or an empty dict if it has not ended."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run / "summary.json").read_bytes()))
    return {}


def evaluation_scores(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers in a line of `eval.jsonl` by their names as metrics, such as `eval/info/success`."""
    own = {"": record} | {f"policies/{name}/": each for name, each in record.get("policies", {}).items()}
    scores = {f"eval/{prefix}return_mean": each["return_mean"] for prefix, each in own.items()}
    return scores | {f"eval/{prefix}info/{k}": v for prefix, each in own.items() for k, v in each["info"].items()}


def _holds_run(path: Path) -> bool:
    return any(os.path.lexists(path / name) for name in ("metrics.jsonl", "checkpoints"))
