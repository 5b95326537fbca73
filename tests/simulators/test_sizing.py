"""The choice of `simulators.processes: auto`, from timings that are given and not measured."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simmaster.config.loading import load_config
from simmaster.envs.timing import StepTime, Timing
from simmaster.remote.host import processes_for_host
from simmaster.simulators.sizing import Machine, Overheads, Workload, choose_processes

CARTPOLE, HOPPER, PONG = StepTime(25e-6), StepTime(120e-6), StepTime(400e-6)
COMPUTES, SLEEPS = StepTime(0.02), StepTime(0.0002, 0.02)
QUICK_TO_START = Timing(SLEEPS, build_seconds=0.01, start_seconds=0.5, process_bytes=40 << 20)


def choose(step, count, cores, free_bytes=1 << 40, spare=4096, timing=None, **run):
    run = {"timeout_seconds": 60, "startup_seconds": 300, **run}
    timing = QUICK_TO_START._replace(step=step, **(timing or {}))
    work = Workload(count=count, timing=timing, overheads=Overheads(), **run)
    return choose_processes(work, Machine(cores, free_bytes, spare), untimed=max(1, min(cores - 1, count // 2)))


@pytest.mark.parametrize(
    ("step", "count", "cores", "processes"),
    [
        (CARTPOLE, 64, 2, 1),
        (CARTPOLE, 512, 2, 1),
        (HOPPER, 64, 2, 2),
        (PONG, 32, 2, 2),
        (PONG, 32, 1, 1),
        (COMPUTES, 32, 2, 2),
        (COMPUTES, 32, 64, 32),
        (COMPUTES, 256, 64, 64),
        (SLEEPS, 32, 2, 32),
        (StepTime(0.01, 0.01), 32, 2, 4),
        # One master answers about 7,000 messages a second.
        (CARTPOLE, 64, 64, 2),
        (CARTPOLE, 4096, 64, 8),
        (PONG, 32, 64, 7),
    ],
)
def test_processes_follow_the_step(step, count, cores, processes):
    assert choose(step, count, cores).processes == processes


@pytest.mark.parametrize(
    ("step", "changes", "processes", "reason"),
    [
        (SLEEPS, {"free_bytes": 1210 << 20}, 10, "RAM"),
        (SLEEPS, {"free_bytes": 0}, 3, "RAM"),
        (SLEEPS, {"spare": 7}, 7, "system"),
        (SLEEPS, {"timing": {"start_seconds": 20}}, 15, "start in good time"),
        (SLEEPS, {"steps": 200}, 8, "so short a run"),
        (StepTime(0.0, 3.0), {}, 10, "timeout_seconds"),
        (SLEEPS, {"timing": {"is_resizable_vector": True}}, 3, "vector"),
        (StepTime(5e-6), {"timing": {"build_seconds": 10}}, 3, "slow to build"),
    ],
)
def test_a_limit_is_kept_and_named(step, changes, processes, reason):
    choice = choose(step, 32, 4, **changes)
    assert (choice.processes, reason in choice.reason) == (processes, True)


@given(st.floats(0, 100), st.floats(0, 100), st.integers(1, 300), st.integers(1, 128), st.integers(0, 300))
def test_any_timing_gives_a_possible_number_and_only_waiting_gives_more_than_the_cores(
    computing, waiting, count, cores, spare
):
    assert (
        1 <= choose(StepTime(computing, waiting), count, cores, spare=spare).processes <= min(count, max(cores, spare))
    )
    assert choose(StepTime(computing), 2 * cores * count, cores).processes <= cores


@given(st.floats(0.02, 0.2), st.floats(0, 0.2), st.integers(1, 32), st.integers(1, 64))
def test_a_slow_environment_gets_nearly_all_the_processes_that_it_can_use(computing, waiting, count, cores):
    usable = min(count, math.floor(cores * (computing + waiting) / computing))
    assert choose(StepTime(computing, waiting), count, cores).processes >= 0.9 * usable


@pytest.mark.parametrize(
    ("step", "cores", "masters", "processes"),
    [(COMPUTES, 64, 1, 64), (SLEEPS, 2, 1, 32), (CARTPOLE, 64, 1, 2), (CARTPOLE, 64, 8, 8), (CARTPOLE, 2, 8, 2)],
)
def test_a_remote_host_fills_its_cores_if_a_master_can_answer_and_serves_every_rank(step, cores, masters, processes):
    machine, timing = Machine(cores, 1 << 40, 4096, has_master=False), QUICK_TO_START._replace(step=step)
    assert processes_for_host(load_config({"env.id": "A-v0"}), timing, machine, masters) == processes
