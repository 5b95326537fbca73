import numpy as np
import pytest

from simmaster.report.chart import Samples


@pytest.mark.parametrize("count", [0, 1, 1601, 1602, 5000])
def test_samples_are_few_and_evenly_spaced_and_keep_both_ends(count):
    samples = Samples()
    for x in range(count):
        samples.add(x, -x)
    xs = samples.points()[:, 0].tolist()
    assert xs[:1] + xs[-1:] == ([0, count - 1] if count else [])
    assert len(set(xs)) == len(xs) <= 1601
    assert len(set(np.diff(xs[:-1]))) <= 1
