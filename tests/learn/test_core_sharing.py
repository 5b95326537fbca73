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
