"""More connections than a server has file descriptors for."""

import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from crowd import LIMIT, answered, idle_connections, limit_files, plain_clients
from hosts import says, started
from jobs import make_job
from support import PlainClient, free_port, lines, summary, wait_for

from simmaster import dumps, loads
from simmaster.config.addresses import Address
from simmaster.service import TrainerClient
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.endpoints import Pipes
from simmaster.wire.keys import ClientKeys, keygen

pytestmark = pytest.mark.faults

MASTER = """
import sys
from pathlib import Path
from simmaster import SimulatorMaster

class Master(SimulatorMaster):
    def _on_state(self, state, ident):
        if state == "open files":
            files = [Path(f"file-{number}").open("w") for number in range(32)]
            for file in files:
                file.close()
        self.reply(ident, state)

with Master(*sys.argv[1:3], keys=sys.argv[3] or None) as master:
    Path("ready").touch()
    master.join()
"""


@contextmanager
def small_master(pipes, keys="", hard=LIMIT):
    with psutil.Popen([sys.executable, "-c", MASTER, *pipes, keys], preexec_fn=limit_files(hard)) as process:
        try:
            wait_for(Path("ready").exists)
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def tcp_pipes():
    return Pipes(*Address("127.0.0.1", free_port()).pair)


def ask(line, state):
    line.send(dumps([b"bot", state, 0.0, False]))
    return loads(wait_for(lambda: line.receive(0.1), 20))


def test_every_one_of_520_clients_is_served_when_only_the_soft_limit_is_low(pipes):
    with small_master(pipes, hard=4 * LIMIT), plain_clients(pipes) as dealers:
        wait_for(lambda: answered(dealers) == 520, 20)


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_at_the_hard_limit_the_master_keeps_descriptors_and_later_takes_new_clients(context, pipes, transport):
    pipes = tcp_pipes() if transport == "tcp" else pipes
    with small_master(pipes):
        early = PlainClient(context, pipes)
        assert early.ask("first", 0, False) == "first"
        with plain_clients(pipes) as dealers:
            wait_for(lambda: answered(dealers) > 300, 20)
            for _ in range(20):
                early.send("open files", 0, False)
                assert early.dealer.poll(10_000)
                assert early.receive() == "open files"
        assert PlainClient(context, pipes, b"late").ask("hello", 0, False) == "hello"


@pytest.mark.parametrize("keys", ["keys", ""])
def test_idle_connections_neither_displace_a_client_nor_keep_a_new_one_out(context, keys):
    keygen("keys")
    endpoint = MasterEndpoint(tcp_pipes(), ClientKeys.read(keys) if keys else None, is_remote=True)
    with small_master(endpoint.pipes, keys) as master:
        early = ClientSockets(context, endpoint, b"bot")
        assert ask(early, "first") == "first"
        with idle_connections(endpoint.pipes.c2s, 520), idle_connections(endpoint.pipes.s2c, 520):
            wait_for(lambda: master.num_fds() > LIMIT // 4, 10)
            assert ask(early, "open files") == "open files"  # A remote line raises if its connection has broken.
            early.push.close()
            early.dealer.close()
            assert ask(ClientSockets(context, endpoint, b"bot"), "late") == "late"


def test_the_service_starts_a_worker_for_an_allowed_client_among_idle_connections():
    keygen("keys")
    with started("serve-trainer", "--port", port := free_port(), "--keys", "keys", preexec_fn=limit_files()) as server:
        says(server, "Serving")
        with idle_connections(address := f"tcp://127.0.0.1:{port}"):
            assert TrainerClient(address, keys="keys").submit("w", **make_job()).result()["weights"]


@pytest.mark.slow
def test_a_crowded_run_writes_checkpoints_and_restarts_its_simulator():
    pipes = tcp_pipes()
    settings = ["env.id=CartPole-v1", "env.count=2", "simulators.processes=1", "run.steps=1e9", "run.dir=out"]
    settings += [f"simulators.listen={pipes.c2s}", "run.checkpoint_seconds=1", "algorithm.epochs=1"]
    with started("train", *settings, preexec_fn=limit_files()) as run:

        def happens(condition):
            wait_for(lambda: run.poll() is not None or condition())
            assert run.poll() is None

        happens(lambda: lines("out", "episodes"))
        with plain_clients(pipes, state=[0.0] * 4), idle_connections(pipes.c2s, 100):
            says(run, "new connections must wait")
            [simulator] = [child for child in run.children() if child.name() != "sh"]
            simulator.kill()
            happens(lambda: lines("out", "restarts"))
            episodes, checkpoints = len(lines("out", "episodes")), set(Path("out/checkpoints").glob("step-*"))
            happens(lambda: len(lines("out", "episodes")) > episodes + 10)
            happens(lambda: set(Path("out/checkpoints").glob("step-*")) - checkpoints)
            run.send_signal(signal.SIGTERM)
            assert run.wait(60) == 143
    assert summary("out")["status"] == "interrupted"
