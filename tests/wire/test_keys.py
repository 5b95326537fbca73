"""CURVE keys, over real TCP."""

import errno
import queue
import shutil
from pathlib import Path

import gymnasium
import pytest
import zmq
from jobs import changed, make_job, same
from support import command, free_port, slow, wait_for

from simmaster import ConfigError, SimulatorMaster, SimulatorProcess, dumps, launch_simulators, loads
from simmaster.config.addresses import Address
from simmaster.errors import SimmasterError
from simmaster.service import ServiceError, TrainerClient
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.endpoints import Pipes, open_socket
from simmaster.wire.handshakes import NotAllowed, Rejected
from simmaster.wire.keys import ClientKeys, KeyPair, MasterKeys, keygen


class Echo(SimulatorMaster):
    def __init__(self, **options):
        self.pipes, self.seen = Pipes(*Address("127.0.0.1", free_port()).pair), queue.Queue()
        super().__init__(*self.pipes, **options)

    def _on_state(self, state, ident):
        self.seen.put(ident)
        self.reply(ident, state if isinstance(state, str) else 0)


@pytest.fixture
def master():
    keygen("keys", ["alice", "bob"])
    with Echo(keys="keys") as master:
        yield master


def keys_of(name):
    return ClientKeys.read(f"keys/clients/{name}")


def ask(line, state):
    line.send(dumps([b"bot", state, 0.0, False]))
    return loads(wait_for(lambda: line.receive(1), 20))


def test_keygen_keeps_secrets_private_adds_clients_and_overwrites_nothing():
    made = command("keygen", "keys")
    before = {file: file.read_bytes() for file in Path("keys").rglob("*.key*")}
    assert command("keygen", "keys", "--client", "bob").returncode == made.returncode == 0
    with pytest.raises(ConfigError, match="'default' already"):
        keygen("keys", ["new", "default"])
    with pytest.raises(ConfigError, match="cannot be a client's name"):
        keygen("keys", ["../bob"])
    master, client = MasterKeys.read("keys"), ClientKeys.read("keys")
    assert all(file.read_bytes() == data for file, data in before.items())
    assert [file.stat().st_mode & 0o777 for file in Path("keys").rglob("*.key_secret")] == [0o600] * 3
    assert [master.name_of(keys.pair.public) for keys in (client, keys_of("bob"))] == ["default", "bob"]
    assert not any(keys.pair.secret.decode() in f"{made}{master}{client}" for keys in (master, client))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.chmod(0o644), "chmod 600"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "is damaged"),
        (lambda file: file.write_bytes(b"\xff\x00"), "is damaged"),
        (Path.unlink, "has no master.key_secret"),
    ],
)
def test_a_spoilt_secret_is_named_and_not_quoted(spoil, message):
    keygen("keys")
    secret = MasterKeys.read("keys").pair.secret.decode()
    spoil(Path("keys/master.key_secret"))
    with pytest.raises(ConfigError, match=message) as caught:
        MasterKeys.read("keys")
    assert secret[:8] not in str(caught.value)


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "10.1.2.3", "eth0", "[::]"])
def test_a_master_without_keys_refuses_to_listen_beyond_loopback(host):
    with pytest.raises(ConfigError, match=r"keys=.*insecure=True"):
        SimulatorMaster("ipc://c2s", f"tcp://{host}:5555")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (lambda: None, "needs keys"),
        (lambda: ClientKeys(KeyPair.new(), keys_of("bob").master), "does not allow this key"),
        (lambda: ClientKeys(keys_of("bob").pair, KeyPair.new().public), "does not have the key in this client's"),
    ],
)
def test_a_client_without_the_right_keys_gets_nothing_in_and_is_told_why(master, context, keys, message):
    with pytest.raises(Rejected, match=message):
        ask(ClientSockets(context, MasterEndpoint(master.pipes, keys()), b"bot"), "stranger")
    assert ask(ClientSockets(context, MasterEndpoint(master.pipes, keys_of("alice")), b"bot"), "hello") == "hello"
    assert (list(master.seen.queue), master.dropped_messages) == ([b"alice:bot"], 0)


def test_a_client_with_keys_refuses_a_master_without(context):
    keygen("keys")
    with Echo() as master, pytest.raises(Rejected, match="has no keys"):
        ask(ClientSockets(context, MasterEndpoint(master.pipes, ClientKeys.read("keys")), b"bot"), "hello")


def test_one_key_can_neither_speak_for_another_s_client_nor_take_its_replies(master, context, caplog):
    alice = ClientSockets(context, MasterEndpoint(master.pipes, keys_of("alice")), b"bot")
    assert ask(alice, "first") == "first"
    client, thieves = master.clients[b"alice:bot"], []
    for identity in (b"bot", b"alice:bot", b"alice:bot#" + b"0" * 32):
        thieves.append(open_socket(context, zmq.DEALER, identity=identity, probe_router=1, **keys_of("bob").options))
        thieves[-1].connect(master.pipes.s2c)
    bob = ClientSockets(context, MasterEndpoint(master.pipes, keys_of("bob")), b"bot")
    wait_for(lambda: caplog.text.count("must set ZMQ_PROBE_ROUTER") == 2)
    assert [ask(bob, "bob's"), ask(alice, "alice's")] == ["bob's", "alice's"]
    assert not any(thief.poll(50) for thief in thieves)
    bob.send(dumps([b"alice:bot", "request", "restart", None, False]))
    wait_for(lambda: b"bob:alice:bot" in master.clients)
    assert master.clients[b"alice:bot"] is client


def test_the_allow_list_may_change_during_a_run(master, context):
    Path("keys/allowed/bob.key").unlink()
    keygen("keys", ["carol"])
    assert ask(ClientSockets(context, MasterEndpoint(master.pipes, keys_of("carol")), b"bot"), "hello") == "hello"
    with pytest.raises(Rejected, match="does not allow"):
        ask(ClientSockets(context, MasterEndpoint(master.pipes, keys_of("bob")), b"bot"), "hello")


@pytest.mark.parametrize("is_name_reused", [False, True])
def test_a_key_that_leaves_the_allow_list_is_cut_off_and_others_are_not(master, context, is_name_reused):
    alice = ClientSockets(context, MasterEndpoint(master.pipes, keys_of("alice"), is_remote=True), b"bot")
    bob = ClientSockets(context, MasterEndpoint(master.pipes, keys_of("bob")), b"bot")
    assert [ask(alice, "a"), ask(bob, "b")] == ["a", "b"]
    Path("keys/allowed/bob.key").unlink()
    if is_name_reused:
        shutil.rmtree("keys/clients/bob")
        keygen("keys", ["bob"])
    with pytest.raises(NotAllowed):
        wait_for(lambda: bob.receive(0.1), 10)
    assert ask(alice, "still") == "still"


def test_a_list_that_cannot_be_read_for_a_moment_revokes_nobody(master, context, monkeypatch):
    def failing(path):
        tries.append(path)
        raise OSError(errno.EIO, "the disk is away")

    alice, tries = ClientSockets(context, MasterEndpoint(master.pipes, keys_of("alice"), is_remote=True), b"bot"), []
    assert ask(alice, "a") == "a"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", failing)
        wait_for(lambda: len(tries) > 1, 10)
    assert ask(alice, "still") == "still"


@pytest.mark.parametrize("flags", [["--serial"], *slow([])])
def test_the_service_cuts_off_a_revoked_key_and_abandons_its_jobs(serve, flags):
    keygen("keys", ["alice", "bob"])
    server, job = serve("--keys", "keys", "--workers", 1, *flags), make_job()
    alice, bob = (TrainerClient(server.address, keys=f"keys/clients/{name}") for name in ("alice", "bob"))
    first, endless = bob.submit("w", **job), bob.submit("w", **changed(job, "config", epochs=10**9, lr=0))
    first.result()
    Path("keys/allowed/bob.key").unlink()
    assert isinstance(endless.exception(10), ServiceError)
    wait_for(lambda: alice.submit("w", **job).exception(30) is None)  # The only worker has become free.


@pytest.mark.parametrize("file", ["master.key_secret", "allowed/new.key", "clients/new/notes", "clients", "allowed"])
def test_keygen_leaves_a_file_of_the_users_where_it_would_write(file):
    (path := Path("keys", file)).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(ConfigError):
        keygen("keys", ["new"])
    assert path.read_text() == "mine"


def test_a_remote_simulator_ends_when_its_connection_breaks(master, context):
    line = ClientSockets(context, MasterEndpoint(master.pipes, keys_of("bob"), is_remote=True), b"bot")
    assert ask(line, "hello") == "hello"
    master.stop()
    with pytest.raises(SimmasterError, match="connection to the master broke"):
        line.receive(20)


def test_both_kinds_of_simulator_take_a_copy_of_a_clients_folder(master):
    class Simulator(SimulatorProcess):
        def _build_player(self):
            return gymnasium.make("CartPole-v1")

    shutil.copytree("keys/clients/bob", "copy")
    (simulator := Simulator(0, *master.pipes, keys="copy")).start()
    with launch_simulators("CartPole-v1", 1, *master.pipes, keys="copy"):
        wait_for(lambda: {ident[:9] for ident in master.seen.queue.copy()} == {b"bob:simul", b"bob:local"})
    simulator.terminate()


def test_the_service_admits_only_its_keys_and_keeps_their_trainers_apart(serve):
    keygen("keys", ["alice", "bob"])
    keygen("others")
    server, job = serve("--serial", "--keys", "keys"), make_job()
    for keys, message in ((None, "needs keys"), ("others", "does not have the key")):
        with pytest.raises(ServiceError, match=message):
            TrainerClient(server.address, keys=keys).submit("w", **job).result()
    alice, again, bob = (
        TrainerClient(server.address, keys=f"keys/clients/{name}").submit("w", **job).result()["weights"]
        for name in ("alice", "alice", "bob")
    )
    assert same(alice, bob)  # Adam's state was new for each.
    assert not same(alice, again)
    Path("keys/allowed/bob.key").unlink()
    with pytest.raises(ServiceError, match="does not allow this key"):
        TrainerClient(server.address, keys="keys/clients/bob").submit("w", **job).result()
