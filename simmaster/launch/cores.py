"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in our affinity mask, or fewer under a container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of our control group and each one above it."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError, ValueError):  # cgroup v1
        quota, period = (int((mount / f"cpu/cpu.cfs_{name}_us").read_text()) for name in ("quota", "period"))
        if quota > 0:
            yield quota / period
    group = Path()
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::"):
                group = Path(line.removeprefix("0::").lstrip("/"))
    for folder in (group, *group.parents):
        with suppress(OSError, ValueError):  # "max" is no limit
            quota, period = map(int, (mount / folder / "cpu.max").read_text().split())
            yield quota / period
