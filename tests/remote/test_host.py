"""`simmaster simulate`, as real processes."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import zmq
from games import game
from hosts import ip, namespaces, says, started
from support import free_port, lines, run_toy, summary, until, wait_for
from toys import toy

import simmaster
from simmaster import ConfigError, SimulatorMaster
from simmaster.config.addresses import Address
from simmaster.remote.host import HostOptions, RemoteHost, share_out
from simmaster.rundir.address_file import MasterLocation, published
from simmaster.wire import messages, remote_messages
from simmaster.wire.keys import ClientKeys, MasterKeys, keygen

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("frequent_reports")]
LISTENING = {"simulators.launcher": "none", "simulators.listen": "tcp://127.0.0.1:0", "run.dir": "out"}
QUICK = LISTENING | {"algorithm.epochs": 1, "env.count": 2}


def remote_host(target, *flags, **options):
    return started("simulate", "--connect", target, "--processes", 1, *flags, **options)


def hosts_heard():
    """The name of each host's session, in the order of their first episodes."""
    return list(dict.fromkeys(line["client"].rpartition("-")[0] for line in lines("out", "episodes")))


def test_hosts_start_first_follow_a_restarted_master_and_leave_with_no_seed_used_twice(caplog):
    keygen("keys")
    settings, flags = QUICK | {"simulators.keys": "keys"}, ["--keys", "keys", "--allow", toy("RandomStart")]
    with remote_host("out", *flags) as first, remote_host("out", *flags) as second:
        says(first, "waiting for a master")
        run_toy("RandomStart", 1e9, settings, until(lambda: len(hosts_heard()) == 2))
        assert not Path("out/address.json").exists()

        def one_leaves(run, metrics):
            if len(hosts_heard()) == 4 and first.poll() is None:
                first.terminate()
                assert first.wait(20) == 143
            elif first.poll() is not None and metrics["clients"] == 2:
                run.stop()

        # With no lag, the run could not go on while it waited for the one that has left.
        settings |= {"algorithm.max_lag": 0, "simulators.max_restarts": 0, "run.seconds": 50}
        result = run_toy("RandomStart", 1e9, settings, one_leaves)
        assert second.poll() is None
    returns = [line["return"] for line in lines("out", "episodes")]
    firsts = {line["client"]: line["return"] for line in reversed(lines("out", "episodes"))}
    assert (result["stop_reason"], result["restarts"], "is lost" in caplog.text) == ("callback", 0, False)
    assert len(set(firsts.values())) == len(firsts) >= 4
    assert len(set(returns)) > 0.99 * len(returns)
    secret = MasterKeys.read("keys").pair.secret
    assert not any(secret in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


@pytest.mark.slow
def test_a_host_takes_up_another_experiment_and_minds_its_own_simulators(caplog):
    address = f"tcp://127.0.0.1:{free_port()}"
    settings = {"simulators.listen": address, "simulators.timeout_seconds": 2, "simulators.max_restarts": 1}
    settings |= {"env.count": 2, "algorithm.segment_steps": 4, "algorithm.epochs": 1}
    flags = ["--group-size", 3, "--allow", toy("Faulty"), "--allow", game("Duel"), "--allow", "my_faults.py:make"]
    Path("my_faults.py").write_text(
        "import gymnasium, os\n"
        "def make(): return gymnasium.wrappers.TransformReward(gymnasium.make('CartPole-v1'), check)\n"
        "def check(reward): return 1 / ('ELSEWHERE' not in os.environ)\n"
    )
    with remote_host(address, *flags, env=os.environ | {"ELSEWHERE": ""}) as process:
        run_toy(game("Duel"), 200, QUICK | settings)
        assert {line["agent"] for line in lines("out", "episodes")} == {"A", "B"}
        assert caplog.text.count("Raise algorithm.batch_size") == 1

        hung = until(lambda: "in misbehave" in process.said())
        assert run_toy("Faulty", 1e9, QUICK | settings | {"run.dir": "2"}, hung, fault="hang", at=50)["restarts"] == 0
        assert "failed, and is restarted: it was silent for 2 s" in process.said()

        result = run_toy("my_faults.py:make", 1e9, settings, until(lambda: "ZeroDivisionError" in caplog.text))
        assert (process.wait(20), result["restarts"]) == (1, 0)
        assert "after 1 restart in a row" in process.said()


@pytest.mark.parametrize(
    ("release", "flags", "cause"),
    [
        ("0.0.1", [], f"the master has simmaster '0.0.1', but the remote host has '{simmaster.__version__}'"),
        (simmaster.__version__, [], "add --allow toys.py:Toy"),
        (simmaster.__version__, ["--allow", "toys.py:Toy"], "the code of toys.py:Toy is a file whose SHA-256"),
    ],
)
def test_a_mismatch_is_named_on_both_sides_and_the_run_goes_on(monkeypatch, caplog, release, flags, cause):
    monkeypatch.setattr(simmaster, "__version__", release)
    Path("toys.py").write_text("def Toy(): pass")
    with remote_host("out", *flags) as process:
        settings = QUICK | {"simulators.launcher": "local"}
        assert run_toy("Toy", 1e9, settings, until(lambda: cause in caplog.text))["status"] == "finished"
        assert process.wait(20) == 2
        assert cause in process.said()
        assert "Traceback" not in process.said()


def test_processes_go_to_the_emptiest_ranks_and_hosts_that_come_at_once_take_turns():
    def ranks(turn, *clients):
        return [remote_messages.Terms("", {}, count, turn) for count in clients]

    assert [share_out(1, ranks(turn, 0, 0, 0)) for turn in range(3)] == [{0: 1}, {1: 1}, {2: 1}]
    assert share_out(5, ranks(0, 64, 0, 8)) == {0: 1, 1: 2, 2: 2}


def test_a_stranger_on_a_dead_masters_port_is_waited_out():
    def tired():
        if time.monotonic() > deadline:
            raise KeyboardInterrupt

    keygen("ours"), keygen("theirs")
    address, keys, deadline = Address("127.0.0.1", free_port()), ClientKeys.read("ours"), time.monotonic() + 1.5
    stale = published(Path(), [MasterLocation.of(address, "dead", keys.master)])
    with SimulatorMaster(*address.pair, keys="theirs"), stale, pytest.raises(KeyboardInterrupt):
        RemoteHost(".", keys, HostOptions(1, 2, None, []), tired).serve()


def test_a_master_with_only_its_second_port_open_gets_no_simulators(caplog):
    def answer():
        if "Open both" in caplog.text:
            raise KeyboardInterrupt
        if router.poll(0):
            router.send_multipart([router.recv_multipart()[0], messages.encode(remote_messages.Terms("run", {}, 0, 0))])

    first, second = Address("127.0.0.1", free_port()).pair
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        router.bind(second)
        with pytest.raises(KeyboardInterrupt):
            RemoteHost(first, None, HostOptions(1, 2, None, []), answer).serve()
    assert f"answers at {second}, but not at {first}" in caplog.text


def test_a_subclass_has_no_experiment_for_a_remote_host():
    pipes = Address("127.0.0.1", free_port()).pair
    with SimulatorMaster(*pipes), pytest.raises(ConfigError, match=r"refused this machine: .* no experiment"):
        RemoteHost(pipes[0], None, HostOptions(1, 2, None, []), lambda: None).serve()


@pytest.mark.parametrize("target", ["tcp://host", "10.0.0.1", "host:99999", "udp://host:5555", __file__, ""])
def test_what_is_neither_an_address_nor_a_folder_is_refused(target):
    with pytest.raises(ConfigError, match="--connect must be"):
        RemoteHost(target, None, HostOptions(1, 2, None, []), lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "ALE/Pong-v5"])
def test_across_namespaces_a_run_goes_on_as_hosts_join_lose_their_link_and_leave(env):
    def goes_on_with(clients):
        before = len(lines("out", "metrics"))
        wait_for(lambda: [line["clients"] for line in lines("out", "metrics")[before:]][-2:] == [clients] * 2, 100)

    keygen("keys", ["a", "b"])
    config = [f"env.id={env}", "env.count=8", "algorithm.epochs=1", "run.dir=out", "run.steps=1e9"]
    config += ["simulators={launcher: none, listen: 'tcp://*:5555', keys: keys, timeout_seconds: 3}"]
    with namespaces(3) as (home, one, other), ExitStack() as processes:
        first = processes.enter_context(remote_host("tcp://10.77.1.1:5555", "--keys", "keys/clients/a", host=one))
        master = processes.enter_context(started("train", *config, host=home))
        processes.enter_context(remote_host("out", "--keys", "keys/clients/b", "--group-size", 2, host=other))
        goes_on_with(8 + 4)
        ip(f"-n {home} link set cable1 down")
        goes_on_with(4)
        ip(f"-n {home} link set cable1 up")
        goes_on_with(8 + 4)
        first.send_signal(signal.SIGINT)
        goes_on_with(4)
        master.terminate()
        assert (first.wait(20), master.wait(60), summary("out")["restarts"]) == (130, 143, 0)
        assert "the master has gone" in first.said()
        assert "is restarted" not in first.said()
