import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from simmaster.config.loading import load_config
from simmaster.envs.multiagent.policy_mapping import single_agent_mapping
from simmaster.envs.timing import StepTime, Timing
from simmaster.errors import ConfigError
from simmaster.launch.ranks import Rank
from simmaster.simulators.placement import follows_timing, halves, place, placement_for
from simmaster.spaces.description import Spaces

CHEAP, COMPUTES, SLEEPS = StepTime(20e-6), StepTime(0.02), StepTime(0.0004, 0.02)


@pytest.fixture(autouse=True)
def four_cores_and_room(monkeypatch):
    monkeypatch.setattr("simmaster.launch.ranks.usable_cores", lambda: 4)
    monkeypatch.setattr("simmaster.simulators.placement.free_ram", lambda: 16 << 30)
    monkeypatch.setattr("simmaster.simulators.placement.spare_processes", lambda: 1000)


def placed(step, settings=None, rank=Rank(), ray_cpus=None):  # noqa: B008
    config = load_config({"env.id": "A-v0", **(settings or {})})
    mapping = single_agent_mapping(config, Spaces(spaces.Discrete(2), spaces.Discrete(2)))
    timing = Timing(step, 0.01, 0.5, 40 << 20) if step and follows_timing(config) else None
    return placement_for(config, mapping, timing, rank, ray_cpus)


def test_each_simulator_has_two_groups_if_it_has_two_environments():
    assert place(8, 2, "auto") == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert place(3, 3, "auto") == [[[0]], [[1]], [[2]]]
    assert place(4, 1, "auto") == [[[0, 1], [2, 3]]]


@pytest.mark.parametrize(
    ("cores", "settings", "groups"),
    [
        (2, {}, 1),
        (3, {}, 2),
        (2, {"algorithm.epochs": 1}, 2),
        (2, {"run.deterministic": True}, 1),  # Its observations are so few that it has one team.
        (2, {"run.deterministic": True, "env.count": 200}, 2),
        (2, {"simulators.processes": 1}, 2),
        (2, {"simulators.groups": 4}, 4),
    ],
)
def test_a_lone_timed_simulator_has_one_group_if_the_learner_needs_the_other_core(monkeypatch, cores, settings, groups):
    monkeypatch.setattr("simmaster.launch.ranks.usable_cores", lambda: cores)
    assert [len(simulator) for simulator in placed(StepTime(5e-6), {"algorithm.epochs": 4} | settings).simulators] == [
        groups
    ]


def test_simulators_that_fill_two_cores_keep_two_groups_each(monkeypatch):
    monkeypatch.setattr("simmaster.launch.ranks.usable_cores", lambda: 2)
    assert [len(simulator) for simulator in placed(COMPUTES, {"algorithm.epochs": 4}).simulators] == [2, 2]


def test_one_group_is_split_on_two_cores_too_if_it_would_not_fit_a_message(monkeypatch):
    monkeypatch.setattr("simmaster.launch.ranks.usable_cores", lambda: 2)
    monkeypatch.setattr("simmaster.simulators.placement.MAX_MESSAGE_BYTES", 1000)
    sizes = [len(group) for simulator in placed(CHEAP, {"algorithm.epochs": 4}).simulators for group in simulator]
    assert sum(sizes) == 32
    assert max(sizes) <= 1000 // 80  # Each environment may send two observations of 8 bytes, and 64 bytes more.


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 200))
def test_automatic_groups_hold_each_environment_once_fit_a_message_and_keep_to_one_team(count, processes, largest):
    simulators = place(count, processes := min(count, processes), "auto", largest)
    groups = [group for simulator in simulators for group in simulator]
    assert (len(simulators), all(simulators)) == (processes, True)
    assert sorted(number for group in groups for number in group) == list(range(count))
    assert max(map(len, groups)) <= largest
    assert all(any(set(group) <= set(team) for team in halves(count, "auto")) for group in groups)


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_a_set_number_of_groups_does_not_depend_on_the_processes(processes):
    groups = [group for simulator in place(12, processes, 6) for group in simulator]
    assert sorted(groups) == [[n, n + 1] for n in range(0, 12, 2)]


@pytest.mark.parametrize(("processes", "groups"), [(5, "auto"), (2, 1), (1, 5)])
def test_an_impossible_placement_is_refused(processes, groups):
    with pytest.raises(ConfigError, match=r"env\.count"):
        placed(CHEAP, {"env.count": 4, "simulators": {"processes": processes, "groups": groups}})


@pytest.mark.parametrize(
    ("step", "settings", "groups", "busy_cores", "description"),
    [
        (COMPUTES, {}, 8, 4, "4 simulator processes, enough to fill the cores: a step computes for 20 ms"),
        (SLEEPS, {}, 32, 1, "32 simulator processes, one for each environment: a step waits for 20 ms and computes"),
        (SLEEPS, {"simulators.groups": 6}, 6, 0, "6 simulator processes, one for each group"),
        (SLEEPS, {"simulators.groups": 1}, 1, 1, "1 simulator process, since there is one group"),
        (SLEEPS, {"simulators.processes": 2}, 4, 2, "2 simulator processes, as simulators.processes says"),
        (SLEEPS, {"simulators.processes": 0}, 2, 1, "this process, as simulators.processes says"),
        (SLEEPS, {"run.deterministic": True}, 3, 3, "3 simulator processes, going by the cores alone: a determin"),
        (None, {}, 6, 3, "3 simulator processes, going by the cores alone: a step could not be timed"),
        (CHEAP, {"algorithm.name": "finite_differences"}, 4, 4, "4 worker processes, enough to fill the cores"),
        (SLEEPS, {"algorithm.name": "finite_differences"}, 20, 0, "20 worker processes, the most that the RAM allows"),
    ],
)
def test_a_placement_obeys_the_config_and_says_why(step, settings, groups, busy_cores, description):
    placement = placed(step, settings)
    assert placement.description.startswith(description)
    assert (sum(map(len, placement.simulators)), placement.busy_cores) == (groups, busy_cores)


def test_a_rank_fills_its_share_of_the_cores_with_its_share_of_the_environments():
    placement = placed(COMPUTES, {"env.count": 8}, Rank(1, 2, 1, 2))
    assert (placement.simulators, placement.busy_cores) == ([[[4], [6]], [[5], [7]]], 2)


@pytest.mark.parametrize(("step", "simulators"), [(CHEAP, 2), (COMPUTES, 12), (SLEEPS, 12)])
def test_ray_gets_no_more_simulators_than_it_has_cpus_and_none_counts_as_local(step, simulators):
    placement = placed(step, {"simulators.launcher": "ray"}, ray_cpus=12)
    assert (len(placement.simulators), placement.local_simulators, placement.busy_cores) == (simulators, 0, 0)
