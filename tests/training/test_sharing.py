import pytest

from simmaster.training.sharing import CoreSharing


@pytest.mark.parametrize(("alone", "shared", "most"), [(0.1, 0.06, 0.061), (0.1, 1.0, 0.105), (0.001, 0.002, 0.001001)])
def test_steps_take_about_as_long_as_the_faster_choice(alone, shared, most):
    sharing, total = CoreSharing(), 0
    for _ in range(3000):
        threads = sharing.threads(4)
        sharing.note(threads, seconds := alone if threads == 1 else shared)
        total += seconds
    assert total / 3000 < most
