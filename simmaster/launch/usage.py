"""`Usage`: the CPU time that this process and its descendants have had, and the time that they have queued for it."""

import glob
import resource
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    """A reading of the clocks that tell computing from waiting. Only the difference of two readings has a meaning."""

    wall_seconds: float
    own_seconds: float
    """The CPU time of all this process's threads."""
    descendants_seconds: float
    """The CPU time of the processes beneath it, living or ended."""
    queued_seconds: float
    """How long all their threads were ready to run while the cores were taken. Only Linux tells."""
    sleeps: int
    """How often this process's threads have given up a core of their own accord."""

    @classmethod
    def now(cls) -> "Usage":
        process = psutil.Process()
        running, queued = _scheduled_seconds(process.children(recursive=True))
        queued += _scheduled_seconds([process])[1]
        own, ended = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        descendants = running + ended.ru_utime + ended.ru_stime
        return cls(time.perf_counter(), time.process_time(), descendants, queued, own.ru_nvcsw)

    def since(self, earlier: "Usage") -> "Usage":
        return Usage._make(max(0, now - then) for now, then in zip(self, earlier, strict=True))

    @property
    def cpu_seconds(self) -> float:
        return self.own_seconds + self.descendants_seconds

    @property
    def waiting_seconds(self) -> float:
        """The time in which no thread had a core or wanted one. A process that never slept has not waited."""
        if not self.sleeps:  # The gap is then a virtual machine's pause.
            return 0.0
        return max(0.0, self.wall_seconds - self.cpu_seconds - self.queued_seconds)


def _scheduled_seconds(processes: list[psutil.Process]) -> tuple[float, float]:
    """Return the time that these processes' living threads have spent on a core, and in the queue for one."""
    running = queued = 0.0
    for process in processes:
        threads = glob.glob(f"/proc/{process.pid}/task/*/schedstat")  # noqa: PTH207 - `Path.glob` may raise.
        for file in threads:
            with suppress(OSError):  # The thread has just ended.
                on_core, in_queue, _ = map(int, Path(file).read_text().split())
                running, queued = running + on_core / 1e9, queued + in_queue / 1e9
        if not threads:  # Only Linux has those files. They are preferred because its CPU times count in 10 ms ticks.
            with suppress(psutil.Error):
                times = process.cpu_times()
                running += times.user + times.system
    return running, queued
