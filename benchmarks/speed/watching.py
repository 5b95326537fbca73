"""Running one of `contenders/` in a process of its own, and watching its progress, memory and CPU time."""

import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from speed.tables import Sample

SCRIPTS = Path(__file__).resolve().parents[1] / "contenders"
_WARM_UP_SECONDS, _FEWEST_REPORTS = 1.5, 3
_SILENT_SECONDS = 600
_SHARE_FOR_READING = 0.005  # Of a core, however many processes a contender has.
# The first two can halve OpenBLAS's speed, and the last would have a contender compile its Python at every start.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")


class Failed(Exception):
    """A contender ended or fell silent."""


class Reading(NamedTuple):
    clock: float
    cpu_seconds: float
    machine_seconds: float
    """The CPU time that all programs have taken on our cores, except the benchmark's own process."""
    mib: float
    """Proportional, so that pages which the processes share count once."""


class Run:
    """A contender's process. Its folder is also where it keeps temporary files."""

    def __init__(self, name: str, process: psutil.Popen, folder: Path, began: float) -> None:
        self.name, self.folder, self.began = name, folder, began
        self.reports: list[dict] = []
        self.readings: list[Reading] = []
        self._process, self._next_reading = process, 0.0

    @property
    def peak_mib(self) -> float:
        """The highest reading since the first report that it has kept, so after any warm-up and compilation."""
        return max(reading.mib for reading in self.readings if reading.clock >= self.reports[0]["clock"])

    def wait_for(self, condition: Callable[[list[dict]], object]) -> None:
        """Until its reports meet the condition."""
        while not (self.reports and condition(self.reports)):
            time.sleep(0.1)
            has_ended = self._process.poll() is not None
            with suppress(FileNotFoundError):
                lines = (self.folder / "progress.jsonl").read_text().split("\n")[len(self.reports) : -1]
                self.reports += map(json.loads, lines)
            if time.monotonic() >= self._next_reading:
                self._read()
            is_silent = time.monotonic() - (self.reports[-1]["clock"] if self.reports else self.began) > _SILENT_SECONDS
            if (has_ended or is_silent) and not (self.reports and condition(self.reports)):
                raise self._failure("ended" if has_ended else "is silent")

    def wait_for_end(self) -> None:
        if self._process.wait():
            raise self._failure("failed")

    def steady_rate(self, seconds: float) -> Sample:
        """Steps a second after a warm-up: the slope of a line through its reports, which come with whole updates."""
        self.wait_for(lambda reports: len(reports) > 1 and _span(reports) >= _WARM_UP_SECONDS)
        return self.rate_from_now("steps", seconds, _FEWEST_REPORTS)

    def rate_from_now(self, counter: str, seconds: float, fewest_reports: int) -> Sample:
        """Measure a counter's rise from the latest report on, and forget the reports before that."""
        first, before = len(self.reports) - 1, self._read()
        self.wait_for(lambda reports: len(reports) - first >= fewest_reports and _span(reports[first:]) >= seconds)
        self.reports, after = self.reports[first:], self._read()
        busy = (after.cpu_seconds - before.cpu_seconds) / (after.clock - before.clock)
        machine = (after.machine_seconds - before.machine_seconds) / (after.clock - before.clock)
        return Sample(self.slope(counter), self.peak_mib, details={"busy_cores": busy}, other_cores=machine - busy)

    def slope(self, counter: str) -> float:
        return statistics.linear_regression(*([each[key] for each in self.reports] for key in ("clock", counter))).slope

    def _failure(self, what: str) -> Failed:
        output = (self.folder / "output.txt").read_text(errors="replace")[-3000:].strip()
        return Failed(f"{self.name} {what}: {output}")

    def _read(self) -> Reading:
        cpu, memory, began = 0.0, 0, time.thread_time()
        with suppress(psutil.Error):
            for process in [self._process, *self._process.children(recursive=True)]:
                with suppress(psutil.Error):
                    cpu, memory = cpu + sum(process.cpu_times()[:2]), memory + process.memory_full_info().pss
        self._next_reading = time.monotonic() + max(1, (time.thread_time() - began) / _SHARE_FOR_READING)
        cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in os.sched_getaffinity(0)]
        machine = sum(times.user + times.nice + times.system for times in cores) - time.process_time()
        self.readings.append(Reading(time.monotonic(), cpu, machine, memory / 2**20))
        return self.readings[-1]


def running(
    python: str | Path, script: str, job: dict, variables: Mapping[str, str] | None = None
) -> AbstractContextManager[Run]:
    """Start one of the contenders' scripts on a job."""
    command = [str(python), str(SCRIPTS / script), json.dumps(job)]
    return started(Path(script).stem, command, variables or {}, job.get("cwd"))


@contextmanager
def started(name: str, command: Sequence[str], variables: Mapping[str, str], cwd: str | None = None) -> Iterator[Run]:
    """Start a command with these environment variables, and kill it and its descendants when the block ends."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Path(folder, "output.txt").open("w") as output,
    ):
        inherited = {key: value for key, value in os.environ.items() if key not in _UNSET}
        env = {**inherited, **variables, "TMPDIR": folder}
        options, began = {"env": env, "stdout": output, "stderr": subprocess.STDOUT}, time.monotonic()
        process = psutil.Popen(command, cwd=cwd or folder, start_new_session=True, **options)
        try:
            yield Run(name, process, Path(folder), began)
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
