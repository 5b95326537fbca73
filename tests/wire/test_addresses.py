"""What a master may bind, IPv6 addresses, and the file that says where a run listens."""

import json
import socket
from pathlib import Path

import gymnasium
import pytest
from hosts import says, started
from jobs import make_job
from support import PlainClient, free_port, run_toy, until, wait_for

from simmaster import ConfigError, SimulatorMaster, SimulatorProcess, launch_simulators
from simmaster.config.addresses import Address
from simmaster.launch.ranks import Rank
from simmaster.remote.link import Target
from simmaster.rundir.address_file import MasterLocation, published, read_masters
from simmaster.runtime import listening
from simmaster.service import ServiceError, TrainerClient
from simmaster.simulators import ray_cluster
from simmaster.wire.keys import keygen

MASTERS = [MasterLocation(["tcp://127.0.0.1:5555"], "run", None)]


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")


class Echo(SimulatorMaster):
    def _on_state(self, state, ident):
        self.reply(ident, state if isinstance(state, str) else 0)


def test_a_second_master_is_refused_a_living_masters_path(context, pipes):
    with Echo(*pipes):
        for taken in (pipes, ("ipc://own", pipes.s2c)):
            with pytest.raises(ConfigError, match="already in use"):
                Echo(*taken)
        assert PlainClient(context, pipes).ask("still here", 0, False) == "still here"


def test_a_dead_masters_socket_is_replaced(context):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("c2s")
    for _ in range(2):
        with Echo(*(pipes := ("ipc://c2s", "ipc://s2c"))):
            client = PlainClient(context, pipes)
            assert client.ask("hello", 0, False) == "hello"
            client.dealer.close()


@pytest.mark.parametrize("name", ["notes", "@notes", "link"])
def test_a_master_never_replaces_a_file(name):
    for file in ("notes", "@notes"):
        Path(file).write_text("mine")
    Path("link").symlink_to("notes")
    with pytest.raises(ConfigError, match="not a socket"):
        Echo("ipc://c2s", f"ipc://{name}")
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize("text", ['{"street": "Main"}', '{"masters": []}', '{"masters": ["Bach"]}', "[1]", "\0"])
def test_a_users_own_address_file_is_kept_and_refused_only_if_its_name_is_needed(text):
    Path("address.json").write_text(text)
    with published(Path(), []):
        pass
    with pytest.raises(ConfigError, match="was not written by a run"), published(Path(), MASTERS):
        pass
    assert Path("address.json").read_text() == text


def test_a_run_removes_a_crashed_runs_address_file_but_not_one_that_replaced_its_own():
    with published(Path(), MASTERS):
        left = Path("address.json").read_bytes()
    for masters in ([], [MASTERS[0]._replace(run="next")]):
        Path("address.json").write_bytes(left)
        with published(Path(), masters):
            assert read_masters(Path()) == masters
        assert not Path("address.json").exists()
    with published(Path(), MASTERS):
        Path("address.json").write_text("mine")
    assert Path("address.json").read_text() == "mine"


def test_free_ports_are_sought_only_at_the_host_that_was_named(monkeypatch):
    hosts = []

    class Watched(socket.socket):
        def bind(self, address):
            hosts.append(address[0])
            super().bind(address)

    monkeypatch.setattr(socket, "socket", Watched)
    for host in ("127.0.0.1", "lo"):
        assert listening.pipes_at(f"tcp://{host}:0", Rank()).c2s.startswith(f"tcp://{host}:")
    assert set(hosts) == {"127.0.0.1"}


def test_ipv6_addresses_are_read_wherever_one_is_typed():
    assert Address.parse("tcp://[0:0::1]:7").pair == ("tcp://[::1]:7", "tcp://[::1]:8")
    assert Address.of_server("[::]:7") == Address("[::1]", 7)
    for text in ("[::1]:7", "tcp://[::1]:7"):
        assert Target(text).masters() == [MasterLocation(["tcp://[::1]:7"])]
        assert "on ports 7 and 8" in Target(text).describe()
    with pytest.raises(ValueError, match="IPv6 address between"):
        Address.parse("tcp://[nowhere]:7")


@needs_ipv6
def test_both_kinds_of_simulator_reach_a_master_by_ipv6():
    class Simulator(SimulatorProcess):
        def _build_player(self):
            return gymnasium.make("CartPole-v1")

    pipes = Address("[::1]", free_port()).pair
    with Echo(*pipes) as master, launch_simulators("CartPole-v1", 1, *pipes):
        (simulator := Simulator(0, *pipes)).start()
        wait_for(lambda: len(master.clients) == 2)
        simulator.terminate()


@needs_ipv6
def test_a_run_listens_by_ipv6_and_a_remote_host_finds_it_through_its_folder():
    keygen("keys")
    found, settings = [], {"simulators.listen": "tcp://[::1]:0", "simulators.keys": "keys", "run.dir": "out"}

    def has_a_remote_host():
        found.extend(json.loads(Path("out/address.json").read_text())["masters"][0]["addresses"])
        return Path("out/episodes.jsonl").stat().st_size

    with started("simulate", "--connect", "out", "--keys", "keys", "--processes", 1) as host:
        run_toy("CartPole-v1", 1e9, settings | {"simulators.launcher": "none"}, until(has_a_remote_host))
        says(host, f"to {found[0]}")
    assert found[0].startswith("tcp://[::1]:")


@needs_ipv6
def test_the_service_listens_by_ipv6(serve):
    keygen("keys")
    server, job = serve("--host", "::1", "--keys", "keys"), make_job()
    assert server.address.startswith("tcp://[::1]:")
    with pytest.raises(ServiceError, match="needs keys"):
        TrainerClient(server.address).submit("w", **job).result()
    assert TrainerClient(server.address, keys="keys").submit("w", **job).result()["weights"]


@needs_ipv6
def test_a_ray_head_is_sought_at_an_ipv6_address():
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as head:
        ray_cluster._check_address(f"[::1]:{head.getsockname()[1]}")
        head.settimeout(10)
        head.accept()[0].close()
