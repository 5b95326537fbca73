"""The cores, RAM and processes available to this process, given its CPU affinity and cgroup (container) limits."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

# The limit, the use, and the entry of `memory.stat` for file pages that can be dropped: in cgroup v2, and in v1.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}
_FILES_A_CHILD = 5  # Its pipe, its stack file, its reaper's pipe and its two connections.
_THREADS_A_CHILD = 5  # Its reaper, its own two threads and ZeroMQ's two.
_MOST_PROCESSES = 4096
_most_cores = ContextVar("most_cores", default=math.inf)


@contextmanager
def counting_cores(count: int) -> Iterator[None]:
    """Have `usable_cores` return at most `count` on this thread, so that what it sizes needs no more."""
    token = _most_cores.set(count)
    try:
        yield
    finally:
        _most_cores.reset(token)


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores in this process's affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, _most_cores.get(), *_quotas(root))))


def free_ram(root: Path = Path("/")) -> int:
    """Return the bytes of RAM available without swapping, within any container's or job's limit."""
    free = [psutil.virtual_memory().available]
    for controller, (limit, used, cached) in _MEMORY_FILES.items():
        for folder in _control_groups(root, controller):
            with suppress(OSError, ValueError):  # "max" is no limit
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                free.append(room + sum(int(statistics.get(name, 0)) for name in cached))
    return max(0, min(free))


def spare_processes(root: Path = Path("/")) -> int:
    """Return how many simulator processes would take half of what the limits on open files and on threads allow."""
    spare = [2 * _MOST_PROCESSES]
    for limit, each in ((resource.RLIMIT_NOFILE, _FILES_A_CHILD), (resource.RLIMIT_NPROC, _THREADS_A_CHILD)):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            spare.append(allowed // each)
    for folder in (*_control_groups(root, ""), *_control_groups(root, "pids")):
        with suppress(OSError, ValueError):  # "max" is no limit
            room = int((folder / "pids.max").read_text()) - int((folder / "pids.current").read_text())
            spare.append(room // _THREADS_A_CHILD)
    return max(0, min(spare) // 2)


def _quotas(root: Path) -> Iterator[float]:
    for folder in _control_groups(root, "cpu"):
        with suppress(OSError, ValueError):
            quota, period = (int((folder / f"cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
            if quota > 0:
                yield quota / period
    for folder in _control_groups(root, ""):
        with suppress(OSError, ValueError):
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            yield quota / period


def _control_groups(root: Path, controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and its ancestors, for a v1 `controller`, or "" for v2."""
    group = Path()
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
    return [root / "sys/fs/cgroup" / controller / folder for folder in (group, *group.parents)]
