"""Several learners. Starting a rank takes seconds, so one pair plays many scenes of `on_ranks.py`."""

import json
from pathlib import Path

import pytest
from hosts import RANK_ENV, started, two_ranks
from support import checkpoint, free_port, lines, summary

from simmaster import ConfigError, train


def results(scene, ranks=(0, 1)):
    return [json.loads(Path(f"{scene}-{rank}.json").read_text()) for rank in ranks]


@pytest.mark.slow
def test_two_ranks_learn_as_one_keep_one_folder_and_end_together():
    scenes = "one_update", "whole_run", "resumed", "finished", "self_play", "two_policies", "other_configs"
    with two_ranks(
        "on_ranks", "listening", "nccl_settings", *scenes, "lucky", "starved", "failing_on_one", "lost"
    ) as ranks:
        assert ranks[0].wait(200) == 0
    assert results("listening") == [["127.0.0.1"] * 2, ["127.0.0.1"]]  # Rank 0's store, and each one's gloo.
    made_with, left = results("nccl_settings")[0]
    assert (made_with["TORCH_NCCL_BLOCKING_WAIT"], made_with["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == ("1", "0")
    assert left == {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    assert all(type(count) is int and count > 20 for count in results("one_update")), results("one_update")

    for scene, steps in (("whole_run", 1000), ("resumed", 1500), ("finished", 1500), ("self_play", 600)):
        first, second = results(scene)
        assert first["weights_sha256"] == second["weights_sha256"], scene
        assert first["stop_reason"] == second["stop_reason"] == "steps"
        assert steps <= first["steps"] == second["steps"] < steps + 16
    first, _ = results("whole_run")
    assert [rank["weights_sha256"] for rank in first["ranks"]] == [first["weights_sha256"]] * 2
    assert [rank["steps"] in (500, 501) for rank in first["ranks"]] == [True, True]
    episodes = lines("out-0", "episodes")
    assert [line["steps"] for line in episodes] == sorted(line["steps"] for line in episodes)
    assert len({line["return"] for line in episodes}) + 2 >= len(episodes) == results("resumed")[0]["steps"]
    assert {line["client"] for line in episodes} == {"local-0-0/0", "local-0-0/1", "local-1-0/2", "local-1-0/3"}
    assert 1300 < int(checkpoint("out-0")[0]["default/steps"]) <= len(episodes)
    assert [Path(name).exists() for name in ("callback-on-0", "callback-on-1", "out-1")] == [True, False, False]

    assert [each["stop_reason"] for each in results("lucky") + results("starved")] == ["steps"] * 2 + ["callback"] * 2
    assert all("only one policy" in error for error in results("two_policies"))
    assert all("algorithm.gamma from 0.5 to 0.75" in error for error in results("other_configs"))
    assert all("the gearbox jammed" in error for error in results("failing_on_one"))
    assert summary("failing")["error"].startswith("rank 1 failed: simulator local-1-0 failed")
    assert results("lost", [0])[0].startswith("RunError: another rank has ended")
    assert (summary("lost")["status"], int(checkpoint("lost")[0]["default/updates"])) == ("failed", 3)


def test_a_rank_that_cannot_use_its_interface_ends_the_other_with_the_cause():
    shared = RANK_ENV | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        started("train", "env.id=CartPole-v1", env=shared | {"RANK": "0"}) as first,
        started("train", "env.id=CartPole-v1", env=shared | {"RANK": "1", "GLOO_SOCKET_IFNAME": "nowhere"}) as second,
    ):
        assert (second.wait(60), first.wait(30)) == (2, 2)
        assert "on rank 1" in first.said()
        assert all("GLOO_SOCKET_IFNAME" in rank.said() for rank in (first, second))


@pytest.mark.slow
def test_a_rank_that_falls_silent_ends_the_run():
    with two_ranks("on_ranks", "frozen") as ranks:
        assert ranks[0].wait(100) == 0
    assert "has been silent for 2 s" in summary("lost")["error"]


@pytest.mark.slow
def test_cartpole_is_learned_under_torchrun_and_the_ranks_weights_end_identical():
    launcher = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    run = ["--config", "cartpole.yaml", "run.dir=out", "run.stop_at_return=475", "run.steps=3e5"]
    with started(*launcher, "-m", "simmaster.run", *run, module="torch.distributed.run", env=RANK_ENV) as process:
        assert process.wait(230) == 0
    result = summary("out")
    assert (result["stop_reason"], result["return_mean"] >= 475) == ("stop_at_return", True)
    assert [rank["weights_sha256"] for rank in result["ranks"]] == [result["weights_sha256"]] * 2


@pytest.mark.parametrize(
    ("rank", "settings", "message"),
    [
        ("0", {"env.count": 3}, "2 ranks cannot share"),
        ("0", {"run.deterministic": True}, "several ranks"),
        ("2", {}, "RANK='2', WORLD_SIZE='2'"),
    ],
)
def test_what_ranks_cannot_do_is_refused_before_they_meet(monkeypatch, rank, settings, message):
    for name, value in {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        train("cartpole.yaml", settings)
