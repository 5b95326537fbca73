import pytest

from simmaster.config.loading import load_config
from simmaster.errors import ConfigError
from simmaster.simulators.placement import place, placement_for


def test_each_simulator_has_two_groups_and_a_core():
    assert place(8, "auto", "auto", cores=2) == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert place(1, "auto", "auto", cores=64) == [[[0]]]
    assert [len(groups) for groups in place(8, 4, "auto", cores=1)] == [2] * 4
    assert place(4, 1, "auto", cores=64) == place(4, 0, "auto", cores=64) == [[[0, 1], [2, 3]]]


@pytest.mark.parametrize("processes", [0, 1, 2, 3])
def test_a_set_number_of_groups_does_not_depend_on_the_processes(processes):
    groups = [group for simulator in place(12, processes, 6, cores=3) for group in simulator]
    assert sorted(groups) == [[n, n + 1] for n in range(0, 12, 2)]


@pytest.mark.parametrize(("processes", "groups"), [(5, "auto"), (2, 1), (1, 5)])
def test_an_impossible_placement_is_refused(processes, groups):
    with pytest.raises(ConfigError, match=r"env\.count"):
        place(4, processes, groups, cores=1)


def test_one_core_is_left_for_the_master():
    assert len(placement_for(load_config({"env.id": "CartPole-v1", "env.count": 8}), cores=3)) == 2
