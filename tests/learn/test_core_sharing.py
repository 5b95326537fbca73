import pytest

from simmaster.learn.core_sharing import CoreSharing, planned


@pytest.mark.parametrize(("alone", "shared", "most"), [(0.1, 0.06, 0.061), (0.1, 1.0, 0.105), (0.001, 0.002, 0.001001)])
def test_steps_take_about_as_long_as_the_faster_choice(alone, shared, most):
    sharing, total = CoreSharing(), 0
    for _ in range(3000):
        threads = sharing.threads(4)
        sharing.note(threads, seconds := alone if threads == 1 else shared)
        total += seconds
    assert total / 3000 < most


@pytest.mark.parametrize(
    ("row_bytes", "overlapping", "threads"),
    [(2_000, True, [1] * 6), (400_000, False, [2] * 6), (400_000, True, [1, 1, 1, 1, 1, 2])],
)
def test_a_plan_follows_from_the_work_and_not_from_what_acting_does(row_bytes, overlapping, threads):
    plan = planned(2, row_bytes, 1024, 256, overlapping)
    assert [plan(step, False) for step in range(6)] == [plan(step, True) for step in range(6)] == threads


def threads_given(seconds_alone, seconds_shared):
    sharing, given = CoreSharing(), []
    for seconds in seconds_alone:
        given.append(threads := sharing.threads(16))
        sharing.note(threads, seconds if threads == 1 else seconds_shared)
    return given


def test_a_slow_first_step_does_not_make_short_steps_share():
    assert set(threads_given([0.5, 0.1] + [0.004] * 100, 0.01)) == {1}


def test_steps_that_have_become_short_stop_sharing():
    given = threads_given([0.02] * 10 + [0.004] * 200, 0.01)
    assert (given[5], set(given[100:])) == (16, {1})


def test_long_steps_lose_little_time_to_being_timed_alone():
    given = threads_given([0.1] * 3000, 0.01)
    assert 0 < 0.1 * given[3:].count(1) < 0.04 * 0.01 * given.count(16)
