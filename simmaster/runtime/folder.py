"""The run folder: claiming it, and its logs."""

import itertools
import json
import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from simmaster.errors import ConfigError
from simmaster.files import to_json, write_atomically
from simmaster.report.page import render_page
from simmaster.report.tensorboard import EventFile
from simmaster.runtime.logs import read_log

_LOGS = ("metrics.jsonl", "episodes.jsonl", "eval.jsonl")
_OURS = ("config.yaml", *_LOGS, "summary.json", "report.html", "checkpoints")


def check_available(folder: str | None) -> None:
    """Refuse a `run.dir` where a new run would overwrite something, or could not be written."""
    if folder is None:
        return
    path = Path(folder).expanduser().absolute()
    nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not nearest.is_dir():
        raise ConfigError(f"run.dir is {folder}, but {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise ConfigError(f"run.dir is {folder}, but {nearest} is not writable.")
    if (taken := [name for name in _OURS if os.path.lexists(path / name)]) and not _never_trained(path):
        raise ConfigError(f"run.dir is {folder}, which already holds {taken[0]}. Choose another, or leave it out.")


def _never_trained(path: Path) -> bool:
    """Whether the folder holds only a run that ended before its first step, which a second try may replace."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((path / "summary.json").read_bytes())
        return bool(summary["steps"] == 0 and "simmaster" in summary["versions"])
    return False


class RunFolder:
    """A folder that this run alone writes to. Without a `folder`, it is `runs/<name>-<time>`."""

    def __init__(self, folder: str | None, name: str, config_text: str, evaluates: bool) -> None:
        check_available(folder)
        self.config_text = config_text
        try:
            self.path = Path(folder).expanduser().absolute() if folder else _new_default_folder(name)
            self.path.mkdir(parents=True, exist_ok=True)
            if _never_trained(self.path):
                for stale in ("summary.json", "config.yaml"):
                    (self.path / stale).unlink(missing_ok=True)
            with (self.path / "config.yaml").open("x", encoding="utf-8") as file:  # Of two runs, one gets it.
                file.write(config_text)
            logs = [log for log in _LOGS if evaluates or log != "eval.jsonl"]
            with ExitStack() as files:
                self._logs = {log: files.enter_context((self.path / log).open("wb")) for log in logs}
                self._events = files.enter_context(closing(EventFile(self.path)))
                self._files = files.pop_all()
        except OSError as error:
            raise ConfigError(f"cannot create {error.filename}: {error.strerror}. Set another run.dir.") from None

    def log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Append to `<name>.jsonl`."""
        if lines := b"".join(map(to_json, records)):
            self._logs[f"{name}.jsonl"].write(lines)
            self._logs[f"{name}.jsonl"].flush()

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Append to `metrics.jsonl`, where a number that is not finite is null, and to TensorBoard's events."""
        self.log(
            "metrics", [{k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in metrics.items()}]
        )
        self._events.write(metrics["steps"], metrics)

    def log_evaluation(self, record: Mapping[str, Any]) -> None:
        """Append to `eval.jsonl` and to TensorBoard's events."""
        self.log("eval", [record])
        numbers = {"return_mean": record["return_mean"], **{f"info/{k}": v for k, v in record["info"].items()}}
        self._events.write(record["steps"], {f"eval/{name}": value for name, value in numbers.items()})

    def sync_logs(self) -> dict[str, int]:
        """Put the logs on the disk, and give each one's length in bytes."""
        for file in self._logs.values():
            os.fsync(file.fileno())
        return {name: file.tell() for name, file in self._logs.items()}

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write `summary.json`."""
        write_atomically(self.path / "summary.json", to_json(summary, indent=2))

    def write_page(self, title: str, summary: Mapping[str, Any]) -> None:
        """Write `report.html`."""
        evaluations = read_log(self.path / "eval.jsonl") if "eval.jsonl" in self._logs else ()
        page = render_page(title, summary, read_log(self.path / "metrics.jsonl"), evaluations, self.config_text)
        write_atomically(self.path / "report.html", page.encode())

    def close(self) -> None:
        """Close the logs. Every line was flushed when written, so a failure here has been reported already."""
        with suppress(OSError):
            self._files.close()


def _new_default_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
