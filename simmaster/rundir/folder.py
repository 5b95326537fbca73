"""`RunFolder`: the file writer for a run's `config.yaml`, `.jsonl` logs, `summary.json` and `report.html`."""

import json
import logging
import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

from simmaster.errors import ConfigError
from simmaster.files import sync, to_json, unused_name, write_atomically
from simmaster.report.page import render_page
from simmaster.report.tensorboard import EventFile
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.lock import LockedFolder
from simmaster.rundir.logs import LOGS, evaluation_scores, read_log

_SET_ASIDE = "set-aside"


class RunFolder:
    """Writes the files of a locked run folder. On a resume, it first rolls the logs back to `checkpoint`."""

    def __init__(self, locked: LockedFolder, config_text: str, checkpoint: Checkpoint | None) -> None:
        self.locked = locked
        self.config_text = checkpoint.facts["config"] if checkpoint else ""
        """The config of the last checkpoint. A resumed run's new config replaces it only once that has been used."""
        self._logs: dict[str, BinaryIO] = {}
        steps, lengths = (checkpoint.facts["steps"], checkpoint.facts["log_bytes"]) if checkpoint else (0, {})
        try:
            with ExitStack() as self._files:
                cut = [name for name in LOGS if _cut_back(self._pinned / name, lengths.get(name, 0), steps)]
                for name in LOGS:  # First, since two empty logs mark a folder whose config may be replaced.
                    if name in LOGS[:2] or (self._pinned / name).exists():
                        self._open(name)
                if checkpoint is None:
                    self.write_config(config_text)
                (self._pinned / "summary.json").unlink(missing_ok=True)
                self._events = self._files.enter_context(closing(EventFile(self._pinned, steps)))
                self._files = self._files.pop_all()
        except OSError as error:
            raise ConfigError(f"cannot write to {self.path}: {error.strerror}.") from None
        if cut and checkpoint is not None:
            logging.getLogger("simmaster").warning(
                "the run had gone on beyond %s, so it goes back to step %s. Its logs' later lines are now in %s/.",
                checkpoint.path.name,
                f"{steps:,}",
                _SET_ASIDE,
            )

    @property
    def path(self) -> Path:
        return self.locked.path

    def write_config(self, text: str) -> None:
        if text != self.config_text:
            write_atomically(self._pinned / "config.yaml", text.encode())
            self.config_text = text

    def log(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Append records to `<name>.jsonl`, writing NaN and infinity as null."""
        if lines := b"".join(map(_line, records)):
            file = self._logs.get(f"{name}.jsonl") or self._open(f"{name}.jsonl")
            file.write(lines)
            file.flush()

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Log to `metrics.jsonl` and TensorBoard. That has an evaluation's scores already, at its own step."""
        self.log("metrics", [metrics])
        self._events.write(metrics["steps"], {k: v for k, v in metrics.items() if not k.startswith("eval/info/")})

    def log_evaluation(self, record: Mapping[str, Any]) -> None:
        """Log to `eval.jsonl` and TensorBoard."""
        self.log("eval", [record])
        self._events.write(record["steps"], evaluation_scores(record))

    def write_video(self, steps: int, gif: bytes) -> str:
        """Write an evaluation's video, and return its path within the folder."""
        (self._pinned / "videos").mkdir(exist_ok=True)
        write_atomically(self._pinned / (name := f"videos/eval-{steps:012}.gif"), gif)
        return name

    def evaluations(self) -> Iterable[dict[str, Any]]:
        return read_log(self._pinned / "eval.jsonl") if "eval.jsonl" in self._logs else ()

    def last_evaluation(self) -> dict[str, Any] | None:
        return next(iter(deque(self.evaluations(), maxlen=1)), None)

    def log_bytes(self) -> dict[str, int]:
        return {name: file.tell() for name, file in self._logs.items()}

    def sync_logs(self) -> None:
        for file in self._logs.values():
            sync(file.fileno())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self._pinned / "summary.json", to_json(summary, indent=2))

    def write_page(self, title: str, summary: Mapping[str, Any]) -> None:
        metrics = read_log(self._pinned / "metrics.jsonl")
        page = render_page(title, summary, metrics, self.evaluations(), self.config_text)
        write_atomically(self._pinned / "report.html", page.encode())

    def close(self) -> None:
        """Close the logs, ignoring I/O errors: each line was flushed when written, so they were raised then."""
        with suppress(OSError):
            self._files.close()

    @property
    def _pinned(self) -> Path:
        return self.locked.pinned

    def _open(self, name: str) -> BinaryIO:
        self._logs[name] = self._files.enter_context((self._pinned / name).open("ab"))
        return self._logs[name]


def _line(record: Mapping[str, Any]) -> bytes:
    line = to_json(record)
    if b"NaN" in line or b"Infinity" in line:  # Python writes these, but JSON does not have them.
        return to_json(json.loads(line, parse_constant=lambda constant: None))
    return line


def _cut_back(log: Path, length: int, steps: int) -> bool:
    """Truncate a log to the whole lines within `length` bytes, and return whether any were moved to `set-aside/`.

    An evaluation is logged some time after its snapshot, so in `eval.jsonl` the lines up to `steps` stay too.
    """
    if not log.exists():
        return False
    with log.open("r+b") as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(0, min(length, end) - 1))
        # If no line ends at `length`, the log has been edited, and is read from its start.
        kept = file.tell() if length and file.read(1) == b"\n" else 0
        file.seek(kept)
        for line in file:
            fits = kept + len(line) <= length or (log.name == "eval.jsonl" and _steps_of(line) <= steps)
            if not fits or not line.endswith(b"\n"):
                break
            kept += len(line)
        if kept < end:
            file.seek(kept)
            (folder := log.parent / _SET_ASIDE).mkdir(exist_ok=True)
            write_atomically(unused_name(folder / f"{log.stem}-after-{steps:012}.jsonl"), file.read())
            file.truncate(kept)
    return kept < end


def _steps_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["steps"])
    except (ValueError, LookupError, TypeError):
        return math.inf
