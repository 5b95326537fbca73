import os

import psutil
import pytest
from support import run_toy

from simmaster.launch.cores import kept_to_cores

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")


def test_a_run_and_its_simulators_keep_to_their_cores_until_it_ends():
    before, seen = os.sched_getaffinity(0), set()

    def look(run, metrics):
        family = [psutil.Process(), *psutil.Process().children()]
        seen.update(core for each in family for core in each.cpu_affinity())

    run_toy("Toy", 256, {"run.cores": 1, "simulators.processes": 1}, [look])
    assert (len(seen), os.sched_getaffinity(0)) == (1, before)


def test_more_cores_than_there_are_is_all_of_them():
    before = os.sched_getaffinity(0)
    with kept_to_cores(10_000):
        assert os.sched_getaffinity(0) == before
