import pytest

from simmaster.training.driver import SimulatorTime


class Working:
    def __init__(self, clients, busy_seconds):
        self.clients, self.busy_seconds = range(clients), busy_seconds


def test_a_simulator_that_joins_or_leaves_moves_no_past_work_and_counts_by_its_clients():
    time, large, small = SimulatorTime(), Working(9, 100.0), Working(1, 0.0)
    assert time.read([]) == 0
    assert time.read([large]) == time.read([large, small]) == 100
    large.busy_seconds, small.busy_seconds = 100.5, 1.0
    assert time.read([large, small]) == pytest.approx(100.55)
    assert time.read([small]) == time.read([]) == pytest.approx(100.55)
