"""Running one of `contenders/` in a process of its own, and watching its progress, memory and CPU time."""

import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from speed.tables import Sample

_SCRIPTS = Path(__file__).parents[1] / "contenders"
_WARM_UP_SECONDS, _FEWEST_REPORTS = 1.5, 3
_SILENT_SECONDS = 600
_SHARE_FOR_READING = 0.005  # Of a core, however many processes a contender has.


class Failed(Exception):
    """A contender ended or fell silent."""


class Reading(NamedTuple):
    clock: float
    cpu_seconds: float
    mib: float
    """Proportional, so that pages which the processes share count once."""


class Run:
    """Its folder is also where it keeps temporary files."""

    def __init__(self, process: psutil.Popen, folder: Path, began: float) -> None:
        self.folder, self.began = folder, began
        self.reports: list[dict] = []
        self.readings: list[Reading] = []
        self._process, self._next_reading = process, 0.0

    @property
    def peak_mib(self) -> float:
        return max(reading.mib for reading in self.readings)

    def wait_for(self, condition: Callable[[list[dict]], object]) -> None:
        """Until its reports meet the condition."""
        while not (self.reports and condition(self.reports)):
            time.sleep(0.2)
            has_ended = self._process.poll() is not None
            with suppress(FileNotFoundError):
                lines = (self.folder / "progress.jsonl").read_text().split("\n")[len(self.reports) : -1]
                self.reports += map(json.loads, lines)
            if time.monotonic() >= self._next_reading:
                self._read()
            is_silent = time.monotonic() - (self.reports[-1]["clock"] if self.reports else self.began) > _SILENT_SECONDS
            if (has_ended or is_silent) and not (self.reports and condition(self.reports)):
                output = (self.folder / "output.txt").read_text(errors="replace")[-3000:].strip()
                raise Failed(f"{Path(self._process.args[1]).stem} {'ended' if has_ended else 'is silent'}: {output}")

    def steady_rate(self, seconds: float) -> Sample:
        """Steps a second after a warm-up: the slope of a line through its reports, which come with whole updates."""
        self.wait_for(lambda reports: len(reports) > 1 and _span(reports) >= _WARM_UP_SECONDS)
        first, before = len(self.reports) - 1, self._read()
        self.wait_for(lambda reports: len(reports) - first >= _FEWEST_REPORTS and _span(reports[first:]) >= seconds)
        self.reports, after = self.reports[first:], self._read()
        busy = (after.cpu_seconds - before.cpu_seconds) / (after.clock - before.clock)
        return Sample(self.slope("steps"), self.peak_mib, details={"busy_cores": busy})

    def slope(self, counter: str) -> float:
        return statistics.linear_regression(*([each[key] for each in self.reports] for key in ("clock", counter))).slope

    def _read(self) -> Reading:
        cpu, memory, began = 0.0, 0, time.thread_time()
        with suppress(psutil.Error):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.Error):
                    cpu, memory = cpu + sum(process.cpu_times()[:2]), memory + process.memory_full_info().pss
        self._next_reading = time.monotonic() + max(1, (time.thread_time() - began) / _SHARE_FOR_READING)
        self.readings.append(Reading(time.monotonic(), cpu, memory / 2**20))
        return self.readings[-1]


@contextmanager
def running(python: str | Path, script: str, job: dict) -> Iterator[Run]:
    """It is killed, with its descendants, when the block ends."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Path(folder, "output.txt").open("w") as output,
    ):
        command, began = [str(python), str(_SCRIPTS / script), json.dumps(job)], time.monotonic()
        options = {"env": os.environ | {"TMPDIR": folder}, "stdout": output, "stderr": subprocess.STDOUT}
        process = psutil.Popen(command, cwd=job.get("cwd", folder), start_new_session=True, **options)
        try:
            yield Run(process, Path(folder), began)
        finally:
            family = [process, *process.children(recursive=True)] if process.poll() is None else []
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def steady_rate(python: str | Path, script: str, job: dict, seconds: float) -> Sample:
    with running(python, script, job) as run:
        return run.steady_rate(seconds)


def _span(reports: list[dict]) -> float:
    return reports[-1]["clock"] - reports[0]["clock"]
