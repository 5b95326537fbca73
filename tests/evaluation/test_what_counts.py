"""An evaluation's infos reach the logs and choose the best checkpoint, and its videos reach the page."""

from pathlib import Path

import pytest
from PIL import Image
from support import checkpoint, lines, run_toy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from simmaster import ConfigError
from simmaster.report.lines import describe_evaluation

pytestmark = pytest.mark.usefixtures("frequent_reports")
OUT = {"run.dir": "out"}


def test_even_the_only_evaluation_reaches_the_metrics_the_callbacks_and_tensorboard():
    seen = []
    result = run_toy(
        "Guess",
        2000,
        OUT | {"eval": {"greedy": True, "every_steps": 10**6}},
        [lambda run, metrics: seen.append(metrics)],
    )
    [evaluation] = lines("out", "eval")
    assert [each["eval/info/success"] for each in (seen[-1], lines("out", "metrics")[-1], result)] == [1, 1, 1]
    events = EventAccumulator("out").Reload().Scalars("eval/info/success")
    assert [(each.step, each.value) for each in events] == [(evaluation["steps"], 1)]
    assert describe_evaluation(evaluation) == "return 1, success 100% over 10 episodes"


def test_best_by_chooses_the_best_checkpoint():
    evaluation = {"every_steps": 128, "episodes": 200, "best_by": "info/misses"}
    run_toy("Guess", 6000, OUT | {"eval": evaluation, "algorithm.lr": 3e-4})
    misses, best = (
        {each["steps"]: each["info"]["misses"] for each in lines("out", "eval")},
        checkpoint("out", "best.safetensors")[1],
    )
    assert misses[best["steps"]] == best["best_return_mean"] == max(misses.values()) > misses[max(misses)]


def test_a_best_by_that_no_episode_has_is_named_once(caplog):
    run_toy("Guess", 512, OUT | {"eval": {"every_steps": 128, "best_by": "info/sucess"}})
    assert caplog.text.count("Did you mean 'info/success'?") == 1


@pytest.mark.parametrize("processes", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_each_evaluation_is_filmed_for_the_page(processes):
    run_toy("Guess", 2000, OUT | {"eval": {"every_steps": 128, "video": True}, "simulators.processes": processes})
    videos = [each["video"] for each in lines("out", "eval")]
    assert len({*videos}) > 1
    for video in videos:
        with Image.open(Path("out", video)) as gif:
            assert (gif.n_frames, gif.width) == (2, 400)
    assert f'<img src="{videos[-1]}"' in Path("out/report.html").read_text()


def test_an_environment_that_cannot_draw_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"eval.video cannot be recorded(?s:.*)render_mode"):
        run_toy("Toy", 100, OUT | {"eval.video": True})
    assert not Path("out").exists()


def test_a_success_rate_goes_on_across_a_resume_from_the_same_episodes():
    settings = {"run.dir": "run", "run.return_window": 5000}
    for steps in (512, 640):
        run_toy("Guess", steps, settings)
    last = lines("run", "metrics")[-1]
    assert last["info/success"] == pytest.approx(last["return_mean"])
