"""Ray may call outside addresses, so it runs only in a network namespace with no way out."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hosts import namespaces, says, started
from support import alive, free_port, lines, summary, wait_for
from sweeping import ARGUMENTS, statuses
from toys import toy

from simmaster import ConfigError, train

pytestmark = pytest.mark.faults


@pytest.fixture
def sealed():
    """Options for `started`. The paths of Ray's sockets must be short."""
    with namespaces(2) as [host, _], tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        ours = {
            "HOME": folder,
            "PYTHONPATH": f"{Path(__file__).parents[1]}/helpers:{Path(__file__).parents[2]}",
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        yield {"host": host, "env": os.environ | ours}


@pytest.mark.slow
def test_cartpole_is_learned_though_one_of_two_nodes_is_removed(sealed):
    with started(module="on_ray", **sealed) as process:
        assert process.wait(230) == 0
    restarts, result = lines("out", "restarts"), summary("out")
    assert result["stop_reason"] == "callback"
    assert len(restarts) in (1, 2)  # Until Ray notices the loss, it may place the replacement on that node.
    assert {restart["cause"].partition(":")[0] for restart in restarts} == {"Ray lost it"}
    assert lines("out", "metrics")[-1]["clients"] == 8


@pytest.mark.slow
def test_on_a_ray_of_its_own_a_hang_is_shown_and_restarted_and_sigterm_saves_and_ends_all(sealed):
    config = [f"env.id={toy('Faulty')}", "env.kwargs={fault: hang, at: 200}", "env.count=2", "run.dir=out"]
    with started("train", *config, "simulators={launcher: ray, timeout_seconds: 2}", **sealed) as process:
        says(process, "in misbehave", times=2)
        family = process.children(recursive=True)
        sockets = subprocess.check_output(["ip", "netns", "exec", sealed["host"], "ss", "-Hltn"], text=True)
        assert {"127.0.0.1" in line.split()[3] for line in sockets.splitlines()} == {True}, sockets
        process.terminate()
        assert process.wait(60) == 143
        wait_for(lambda: not alive(family), 20)
    assert (summary("out")["status"], summary("out")["steps"] >= 796) == ("interrupted", True)


def test_an_address_with_no_ray_is_refused_at_once():
    settings = {"simulators.launcher": "ray", "simulators.ray_address": f"127.0.0.1:{free_port()}"}
    with pytest.raises(ConfigError, match=r"no Ray answers at 127\.0\.0\.1"):
        train("cartpole.yaml", settings)


@pytest.mark.slow
def test_a_sweeps_runs_are_placed_on_ray(sealed):
    grid = ["--grid", "env.kwargs.jam_at=[null, 3]", "--seeds", 2]
    with started("sweep", "--dir", "out", "--ray", "local", *grid, *ARGUMENTS, **sealed) as process:
        assert process.wait(200) == 1
        assert "on " in process.said().rpartition("2 runs failed")[2]
    assert statuses() == ["finished", "failed"] * 2
