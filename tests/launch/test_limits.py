import os
import resource
from pathlib import Path

import pytest

from simmaster.launch.limits import free_ram, spare_processes, usable_cores


def lay_out(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/cpu.max": "350000 100000"}, 4),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    lay_out(files)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("group", "folder", "names"),
    [
        ("0::/job/step", "job", ["max", "current", "inactive_file"]),
        ("4:memory:/job/step", "memory/job", ["limit_in_bytes", "usage_in_bytes", "total_inactive_file"]),
    ],
)
def test_a_jobs_limit_bounds_the_free_memory_and_its_file_cache_is_free(tmp_path, group, folder, names):
    assert free_ram(tmp_path) > 1000
    files = {names[0]: "1000\n", names[1]: "700\n", "stat": f"anon 650\n{names[2]} 50\n"}
    lay_out({"proc/self/cgroup": group, **{f"sys/fs/cgroup/{folder}/memory.{k}": v for k, v in files.items()}})
    assert free_ram(tmp_path) == 350


def test_the_limits_on_open_files_and_on_a_containers_threads_bound_the_processes(tmp_path, monkeypatch):
    limits = {resource.RLIMIT_NOFILE: 1024, resource.RLIMIT_NPROC: resource.RLIM_INFINITY}
    monkeypatch.setattr(resource, "getrlimit", lambda which: (limits[which], resource.RLIM_INFINITY))
    assert spare_processes(tmp_path) == 102
    lay_out({"sys/fs/cgroup/pids.max": "120\n", "sys/fs/cgroup/pids.current": "20\n"})
    assert spare_processes(tmp_path) == 10
