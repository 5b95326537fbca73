"""The same command on the same folder."""

import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import checkpoint, lines, run_toy, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Toy

from simmaster import ConfigError, RunError, evaluate, load_policy, make_policy, train
from simmaster.learn.learner import Learner
from simmaster.rundir import checkpoint_file
from simmaster.rundir.checkpoint_file import Checkpoint
from simmaster.rundir.folder import _cut_back

OUT = {"run.dir": "out"}


def contents(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_logs_go_forward():
    for log, keys in {"metrics": ["steps", "seconds", "updates", "episodes"], "episodes": ["steps"]}.items():
        for column in ([line[key] for line in lines("out", log)] for key in keys):
            assert column == sorted(column)
    assert len(lines("out", "episodes")) == summary("out")["episodes"]
    events = EventAccumulator("out").Reload().Scalars("steps_per_second")
    assert [event.step for event in events] == [line["steps"] for line in lines("out", "metrics")]


@pytest.mark.faults
def test_a_run_stopped_half_way_carries_on_with_all_that_it_had(states):
    settings = {**OUT, "algorithm.lr": [[0, 1e-3], [10_000, 0]], "algorithm.epochs": 1, "simulators.processes": 1}
    settings |= {"env.count": 25, "algorithm.segment_steps": 10}
    first = run_toy("CartPole-v1", 5000, settings)
    (tensors, facts), before = checkpoint("out"), len(lines("out", "metrics"))
    states.clear()
    second = run_toy("CartPole-v1", 10_000, settings)

    torch.testing.assert_close({f"default/{key}": value for key, value in states[0].items()}, tensors, rtol=0, atol=0)
    assert tensors["default/optimizer.policy.value_head.bias.exp_avg_sq"].any()
    assert tensors["default/policy.inputs.0.normalizer.count"] == first["steps"]
    line = lines("out", "metrics")[before]
    done = line["updates"] - first["updates"]  # The line has the rate of the last of these.
    assert line["lr"] == pytest.approx(5e-4 - 2.5e-5 * (done - 1), abs=1e-5)
    assert 10_000 <= second["steps"] == lines("out", "metrics")[-1]["learned_steps"] < 10_025
    assert second["seconds"] > first["seconds"] == pytest.approx(facts["seconds"], abs=1e-3)
    assert_logs_go_forward()


@pytest.mark.faults
def test_the_best_checkpoint_outlives_worse_days_unless_the_measure_changes(caplog):
    class Paid(Toy):
        def pay(self, action):
            return float(Path("wage").read_text())

    for wage, steps in [("2", 400), ("1", 800)]:
        Path("wage").write_text(wage)
        result = run_toy(Paid, steps, OUT)
    best = checkpoint("out", "best.safetensors")[1]
    assert (result["return_mean"], best["return_mean"], checkpoint("out")[1]["best_return_mean"]) == (3, 6, 6)
    run_toy(Paid, 1200, {**OUT, "eval.episodes": 1})
    assert checkpoint("out", "best.safetensors")[1]["best_return_mean"] == 3
    assert checkpoint("out", f"former-best-{best['steps']:012}.safetensors")[1] == best
    assert "former-best" in caplog.text


def test_a_longer_window_judges_nothing_until_it_is_full():
    run_toy("Toy", 400, OUT)
    assert run_toy("Toy", 500, {**OUT, "run.return_window": 150})["episodes"] > 150
    assert checkpoint("out")[1]["best_return_mean"] is None


def test_a_finished_run_is_evaluated_again_only_under_another_eval():
    for length in (4, 4, 5):
        assert run_toy("Toy", 50, {**OUT, "eval.env.kwargs.length": length})["eval_return_mean"] == length
    assert [line["return_mean"] for line in lines("out", "eval")] == [4, 5]


def test_the_best_checkpoint_is_resumed_from_when_it_is_the_newest(caplog):
    for steps in (400, 800):
        last = run_toy("Toy", steps, OUT)
    max(Path("out/checkpoints").glob("step-*")).unlink()
    Path("out/summary.json").unlink()
    assert run_toy("Toy", 800, OUT)["weights_sha256"] == last["weights_sha256"]
    assert ("goes back" in caplog.text, list(Path("out/checkpoints").glob("damaged-*"))) == (False, [])


def test_a_run_that_fails_again_and_again_spends_neither_its_steps_nor_its_checkpoints(monkeypatch):
    run_toy("Toy", 200, OUT)
    before = {path.name: checkpoint("out", path.name)[1]["steps"] for path in Path("out/checkpoints").iterdir()}
    monkeypatch.setattr(Learner, "update", lambda *_: 1 / 0)
    for _ in range(3):
        with pytest.raises(RunError, match="the learner failed"):
            run_toy("Toy", 500, {**OUT, "run.checkpoint_seconds": 0.001, "run.keep_every_steps": 10})
    assert {path.name: checkpoint("out", path.name)[1]["steps"] for path in Path("out/checkpoints").iterdir()} == before


def test_steps_beyond_the_end_of_a_schedule_to_zero_are_warned_of(caplog):
    run_toy("Guess", 200, decaying := OUT | {"algorithm.lr": [[0, 1e-3], [200, 0]]})
    assert "algorithm.lr is 0" not in caplog.text
    run_toy("Guess", 400, decaying)
    assert "algorithm.lr is 0 from step 200 on" in caplog.text
    run_toy("Guess", 200, {"algorithm.lr": [[0, 1e-3], [50, 0], [200, 0]]})
    assert "algorithm.lr is 0 from step 50 on" in caplog.text


def test_a_resumed_run_replays_no_episode():
    for steps in (100, 200, 300):
        run_toy("RandomStart", steps, OUT)
    returns = [line["return"] for line in lines("out", "episodes")]
    assert len(set(returns)) == len(returns) >= 300


@pytest.mark.parametrize("rule", [{}, {"run.stop_at_return": 3}])
def test_a_finished_run_takes_no_more_steps(rule):
    first, logs = run_toy("Toy", 600, OUT | rule), Path("out/metrics.jsonl").read_bytes()
    second = run_toy("Toy", 600, OUT | rule)
    for key in ("stop_reason", "steps", "episodes", "return_mean", "seconds", "weights_sha256"):
        assert second[key] == first[key]
    assert Path("out/metrics.jsonl").read_bytes() == logs


def test_the_params_that_a_callback_set_are_back_unless_the_config_changes_them():
    class Told(Toy):
        def reset(self, *, seed=None, options=None):
            self.options = options
            return super().reset(seed=seed)

        def info(self):
            return self.options

    params = {"level": 0, "wind": 0}
    run_toy(Told, 200, {**OUT, "env.params": params}, lambda run, metrics: run.set_env_params({"level": 5, "wind": 5}))
    before = len(lines("out", "episodes"))
    run_toy(Told, 400, {**OUT, "env.params": params | {"wind": 1}})
    assert lines("out", "episodes")[before]["info"] == {"level": 5, "wind": 1}


def test_harmless_changes_are_taken_and_shown(capsys):
    train({"env": {"id": "CartPole-v1", "count": 4}, "run.steps": 200, "simulators.processes": 0}, OUT)
    Path("out").rename("moved")
    changes = {"run.dir": "moved", "run.steps": 400, "env.count": 6, "algorithm.lr": 0.002}
    assert train("moved/config.yaml", changes, progress=True)["steps"] >= 400
    shown = capsys.readouterr().out
    assert [text for text in ("env.count from 4 to 6", "algorithm.lr from 0.001 to 0.002") if text not in shown] == []
    assert lines("moved", "metrics")[-1]["lr"] == 0.002
    assert "count: 6" in Path("moved/config.yaml").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"env.kwargs.length": 4}, "env.kwargs.length from unset to 4"),
        ({"env.id": "CartPole-v1"}, "env.id from .* to 'CartPole-v1'"),
        ({"policy.network_kwargs.hidden": [8]}, r"policy.network_kwargs.hidden from .* to \[8\]"),
        ({"algorithm.name": "impala"}, "algorithm.name from 'ppo' to 'impala'"),
        ({"algorithm.gamma": 0.5, "run.seed": 1}, "algorithm.gamma from 0.99 to 0.5; run.seed from 0 to 1"),
    ],
)
def test_other_changes_are_refused_by_name_and_touch_nothing(change, message):
    run_toy("Toy", 100, OUT)
    before = contents()
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 200, OUT | change)
    assert contents() == before


@pytest.mark.parametrize(
    ("first", "second"), [(np.zeros(2), np.ones(2)), (partial(max, 1), partial(max, 2)), ("/a/map:v1", "/b/map:v1")]
)
def test_an_environments_changed_object_or_path_is_refused(first, second):
    for _ in range(2):
        run_toy("Toy", 20, OUT, thing=first)
    with pytest.raises(ConfigError, match=r"env\.kwargs\.thing from"):
        run_toy("Toy", 20, OUT, thing=second)


def test_no_bit_of_a_checkpoint_flips_unnoticed():
    run_toy("Toy", 20, OUT)
    data, rng = Path("out/checkpoints/best.safetensors").read_bytes(), np.random.default_rng(0)
    header = 8 + int.from_bytes(data[:8], "little")
    unnoticed = []
    for at in [*range(60), *rng.integers(header, size=600), *rng.integers(len(data), size=40)]:
        Path("flipped").write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :])
        with suppress(ConfigError):
            unnoticed.append(Checkpoint.read(Path("flipped")) and at)
    assert set(unnoticed) <= {data.index(b"crc32") + i for i in range(5)}  # Which leaves a sound file with no checksum.


@pytest.mark.faults
@pytest.mark.parametrize("damage", [lambda d: d[: len(d) // 2], lambda d: b"", lambda d: d[:-9] + b"\x55" * 9])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(states, caplog, damage):
    for steps in (300, 600):
        run_toy("Toy", steps, OUT)
    *_, previous, newest = sorted(Path("out/checkpoints").glob("step-*"))
    tensors, facts = checkpoint("out", previous.name)
    Path("out/checkpoints/best.safetensors").unlink()
    newest.write_bytes(damaged := damage(newest.read_bytes()))
    assert load_policy("out").value([1]) == load_policy(previous).value([1])
    states.clear()
    assert run_toy("Toy", 900, {**OUT, "simulators.processes": 1})["steps"] >= 900
    assert states[0]["updates"] == tensors["default/updates"] > 0
    assert f"{newest.name} is damaged" in caplog.text
    assert f"goes back to step {facts['steps']}" in caplog.text
    assert newest.with_name(f"damaged-{newest.name}").read_bytes() == damaged
    assert_logs_go_forward()


@pytest.mark.faults
@pytest.mark.parametrize(("harm", "message"), [(Path.unlink, "no checkpoint to resume"), (None, "no sound checkpoint")])
def test_a_run_with_no_sound_checkpoint_never_starts_from_zero(harm, message):
    run_toy("Toy", 100, OUT)
    for path in Path("out/checkpoints").iterdir():
        harm(path) if harm else path.write_bytes(b"?")
    before = contents()
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 200, OUT)
    assert contents() == before


@pytest.mark.slow
@pytest.mark.faults
def test_a_full_disk_fails_the_run_and_the_previous_checkpoint_carries_it_on(monkeypatch, caplog, states):
    first, write = run_toy("Toy", 300, OUT), checkpoint_file.write_atomically

    def with_no_room(path, *data):
        if f"{first['steps']:012}" not in path.name and path.stem != "best":
            path.with_name(f".{path.name}.partial").symlink_to("/dev/full")
        write(path, *data)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):  # noqa: PT012
        patch.setattr(checkpoint_file, "write_atomically", with_no_room)
        run_toy("Toy", 600, {**OUT, "simulators.processes": 1})
    assert "the last checkpoint could not be written (No space left on device)" in caplog.text
    states.clear()
    assert run_toy("Toy", 600, OUT)["status"] == "finished"
    assert states[0]["updates"] == first["updates"]
    assert f"goes back to step {first['steps']}" in caplog.text
    assert_logs_go_forward()


@given(st.lists(st.integers(0, 200), max_size=6), st.data())
def test_a_log_is_cut_back_to_whole_lines_whatever_it_has_lost(numbers, data):
    whole = [json.dumps({"steps": number}).encode() + b"\n" for number in numbers]
    saved, survived = data.draw(st.integers(0, len(whole))), data.draw(st.integers(0, len(b"".join(whole))))
    (log := Path("metrics.jsonl")).write_bytes(text := b"".join(whole)[:survived])
    was_cut = _cut_back(log, len(b"".join(whole[:saved])), 0)
    assert log.read_bytes() == b"".join(whole[: min(saved, text.count(b"\n"))])
    assert was_cut == (log.read_bytes() != text)


def test_policy_load_starts_a_new_run_from_old_weights_once(states):
    run_toy("Toy", 300, {"run.dir": "old"})
    tensors, _ = checkpoint("old")
    states.clear()
    first = run_toy("Toy", 200, {**OUT, "policy.load": "old", "algorithm.name": "impala"}, length=4)
    assert (first["steps"] < 300, states[0]["updates"]) == (True, 0)
    assert [key for key in states[0] if key.startswith("optimizer")] == []
    assert all(value.equal(tensors[f"default/{key}"]) for key, value in states[0].items() if key.startswith("policy"))
    shutil.rmtree("old")
    assert run_toy("Toy", 400, {**OUT, "policy.load": "old", "algorithm.name": "impala"}, length=4)["steps"] >= 400
    assert evaluate("out", episodes=1)["returns"] == [4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"policy.load": "olf"}, "policy.load: .*olf does not exist. Did you mean .*old"),
        ({"env.id": "CartPole-v1"}, "policy.load: .*spaces"),
        ({"policy.recurrent": "gru"}, "(?s)policy.load: .*actor.memory.*policy.recurrent from 'none' to 'gru'"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    run_toy("Toy", 50, {"run.dir": "old"})
    with pytest.raises(ConfigError, match=message):
        run_toy("Toy", 50, {**OUT, "policy.load": "old", **change})
    assert not Path("out").exists()


def test_make_policy_points_to_load_policy():
    with pytest.raises(ConfigError, match="load_policy"):
        make_policy(Toy.observation_space, Toy.action_space, load="old")
