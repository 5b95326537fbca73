import pytest

from simmaster.config.loading import load_config, plain_config
from simmaster.report.bottleneck import advise


@pytest.mark.parametrize(
    ("algorithm", "part", "device", "advice"),
    [
        ("ppo", "learner", "cuda", "fewer algorithm.epochs, a larger algorithm.minibatch_size or a smaller network"),
        ("impala", "learner", "cpu", "a larger algorithm.minibatch_size, a smaller network or a GPU"),
        ("finite_differences", "learner", "cpu", "algorithm.noise: table, a smaller network or a GPU"),
        ("finite_differences", "predictor", "cpu", "a larger algorithm.batch_size"),
        ("ba3c", "simulators", "cpu", "a larger env.count if cores are idle, more cores or a faster environment"),
    ],
)
def test_advice_names_only_what_the_run_could_change(algorithm, part, device, advice):
    config = plain_config(load_config({"env.id": "A-v0", "algorithm.name": algorithm}))
    assert advise(part, config, device) == f"Try {advice}."


@pytest.mark.parametrize("settings", [{"simulators.processes": 2}, {"run.deterministic": True}])
def test_more_processes_are_advised_only_where_no_timing_chose_them(settings):
    config = plain_config(load_config({"env.id": "A-v0", **settings}))
    assert advise("simulators", config, "cpu") == "Try more simulators.processes or a faster environment."
