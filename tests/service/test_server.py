"""The real command and its workers, over TCP."""

import signal
import socket
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import psutil
import pytest
import zmq
from jobs import changed, make_job, policy_for, same, sample
from support import alive, command, free_port, wait_for

from simmaster import ConfigError, SimulatorMaster, dumps, loads
from simmaster.learn.threads import torch_for_run
from simmaster.service import ServiceError, TrainerClient, train_external
from simmaster.service import client as client_module
from simmaster.service.store import TrainerStore
from simmaster.service.trainers import Trainers

JOB = make_job()
ENDLESS = changed(JOB, "config", epochs=10**9, lr=0)


def workers(server):
    return [child for child in alive(server.children()) if child.name() != "sh"]


def wait_until_learning(server, count=1):
    """A worker that has done a job takes no processor time until its next."""
    before = {worker: worker.cpu_times().user for worker in workers(server)}
    wait_for(lambda: sum(worker.cpu_times().user > spent + 0.2 for worker, spent in before.items()) >= count)


def test_a_job_gives_the_same_weights_served_serial_and_in_process(serve):
    with torch_for_run(0):
        trainers = Trainers(TrainerStore(Path()))
        expected = [trainers.run("w", JOB) for _ in range(2)]
    for server in (serve(), serial := serve("--serial")):
        client = TrainerClient(server.address)
        for answer, wanted in zip([client.submit("w", **JOB) for _ in range(2)], expected, strict=True):
            assert same(answer.result()["weights"], wanted["weights"])
            assert answer.result()["info"] == wanted["info"]
    assert not same(expected[0]["weights"], JOB["weights"])
    assert not serial.children()


def test_two_workers_jobs_overlap_and_one_workers_stay_in_order(serve):
    server, done = serve(), []
    with TrainerClient(server.address) as client:
        endless, behind = client.submit("a", **ENDLESS), client.submit("a", **JOB)
        futures = [client.submit("b", **changed(JOB, "config", epochs=epochs)) for epochs in (40, 1, 20, 1)]
        for number, future in enumerate(futures):
            future.add_done_callback(lambda _, number=number: done.append(number))
        wait_for(lambda: len(done) == 4)
        assert done == [0, 1, 2, 3]
        assert all(future.result() for future in futures)
        assert (endless.done(), behind.done()) == (False, False)
    with pytest.raises(ServiceError, match="the client was closed"):
        endless.result(0)


@pytest.mark.faults
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
@pytest.mark.slow
def test_losing_the_server_mid_job_raises_and_changes_no_policy(serve, monkeypatch, number):
    monkeypatch.setitem(client_module._HEARTBEATS, "heartbeat_timeout", 3000)
    server, env = serve(), gymnasium.make("CartPole-v1")
    policies = {"quick": policy_for(env), "slow": policy_for(env)}
    samples = {"quick": sample(env, policies["quick"], 1)[0], "slow": sample(env, policies["slow"], 3000)[0]}
    config = {"address": server.address, "run_uid": "r", "epochs": 500, "minibatch_size": 1, "lr": 1e-9}
    submit, family = TrainerClient.submit, []

    def end_the_server(_):
        family.extend(server.children())
        server.send_signal(number)

    def submitting(self, worker_id, *job):
        future = submit(self, worker_id, *job)
        if worker_id == "r_policy_quick":
            future.add_done_callback(end_the_server)
        return future

    monkeypatch.setattr(TrainerClient, "submit", submitting)
    with pytest.raises(
        ConnectionError, match=f"'r_policy_slow' failed: the trainer service at {server.address} has gone"
    ):
        train_external(policies, samples, config)
    assert all(same(policy.get_weights(), JOB["weights"]) for policy in policies.values())
    if number != signal.SIGSTOP:
        assert server.wait(30) == {signal.SIGKILL: -9, signal.SIGTERM: 143}[number]
        wait_for(lambda: not alive(family))


@pytest.mark.faults
@pytest.mark.slow
def test_a_workers_crash_fails_only_its_job_and_it_is_replaced(serve):
    server = serve()
    client = TrainerClient(server.address)
    first = client.submit("a", **JOB).result()
    [victim], _ = workers(server), client.submit("b", **JOB).result()
    doomed, behind = client.submit("a", **ENDLESS), client.submit("a", **JOB)
    wait_until_learning(server)
    victim.kill()
    with pytest.raises(ServiceError, match=r"the worker 'a' has ended.*killed by signal 9"):
        doomed.result()
    assert same(behind.result()["weights"], first["weights"])  # Its trainer is new, and the other worker's is not.
    assert not same(client.submit("b", **JOB).result()["weights"], first["weights"])


@pytest.mark.faults
@pytest.mark.parametrize("flags", [[], ["--serial"]])
def test_an_overdue_job_is_abandoned_and_leaves_its_trainer_as_it_was(serve, flags):
    client = TrainerClient((server := serve(*flags)).address)
    for uid in ("u", "v"):
        client.submit("a", **JOB | {"uid": uid}).result()
    with pytest.raises(TimeoutError):
        TrainerClient(server.address, timeout_seconds=0.5).submit("a", **ENDLESS).result(60)
    assert same(*(client.submit("a", **JOB | {"uid": uid}).result()["weights"] for uid in ("u", "v")))


@pytest.mark.slow
@pytest.mark.faults
def test_a_stuck_worker_is_replaced_and_its_queue_is_bounded(serve):
    client = TrainerClient((server := serve()).address)
    client.submit("a", **JOB).result()
    [stuck] = workers(server)
    stuck.suspend()
    with pytest.raises(TimeoutError, match=f"no answer from the trainer service at {server.address} within 2 s"):
        TrainerClient(server.address, timeout_seconds=2).submit("a", **JOB).result(60)
    *accepted, refused = [client.submit("a", **JOB) for _ in range(64)]
    with pytest.raises(ServiceError, match="queue is full"):
        refused.result()
    assert all(future.result() for future in accepted)
    assert not alive([stuck])


@pytest.mark.slow
def test_workers_are_bounded_and_idle_ones_freed(serve):
    server = serve("--workers", 1, "--idle-seconds", 1)
    with TrainerClient(server.address, timeout_seconds=3) as client:
        client.submit("a", **ENDLESS)
        with pytest.raises(ServiceError, match="Raise the service's --workers"):
            client.submit("b", **JOB).result()
        wait_for(server.children)
    wait_for(lambda: not server.children())
    with TrainerClient(server.address) as client:  # The process may end a moment before its job is struck off.
        wait_for(lambda: client.submit("b", **JOB).exception() is None)


@pytest.mark.slow
def test_a_trainer_goes_on_after_its_idle_worker_has_ended_and_its_file_goes_with_the_server(serve, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    server = serve("--idle-seconds", 1)
    client = TrainerClient(server.address)
    first, second, last = [client.submit("w", **JOB | {"uid": uid}) for uid in ("busy", "busy", "idle")]
    last.result()
    wait_for(lambda: not workers(server))
    after_a_rest = client.submit("w", **JOB | {"uid": "idle"}).result()["weights"]
    assert same(after_a_rest, second.result()["weights"])
    assert not same(after_a_rest, first.result()["weights"])
    assert len(list(Path().glob("simmaster-trainers-*/*"))) == 2
    server.kill()
    wait_for(lambda: not list(Path().glob("simmaster-trainers-*")))


def test_no_message_harms_the_server(serve, context):
    server, dealer = serve("--serial"), context.socket(zmq.DEALER)
    dealer.connect(server.address)
    job = {"kind": "job", "service": 1, "id": 1, "worker_id": 0, "seconds": 60}
    for frames, cause in [
        ([b"\xc1"], "not msgpack"),
        ([bytes(10_000)], "too long"),
        ([dumps(job | {"service": 2})], "version 2"),
        ([dumps(job)], "neither a hello"),
        ([dumps(job | {"kind": np.ones(2)}), b""], "neither a hello"),
        ([dumps(job | {"seconds": np.nan}), b""], "seconds are nan"),
        ([dumps(job | {"worker_id": [1]}), b""], "worker_id is [1]"),
        ([dumps(job), b"\xc1"], "not msgpack"),
        ([dumps(job), dumps([])], "not a map"),
    ]:
        dealer.send_multipart(frames)
        assert dealer.poll(60_000)
        assert cause in loads(dealer.recv())["error"]
    with pytest.raises(ValueError, match=r"the job for 'u' failed: the weight 'value_head\.bias' is of shape"):
        TrainerClient(server.address).submit(0, **changed(JOB, "weights", **{"value_head.bias": [1, 2]})).result()


@pytest.mark.parametrize("listener", ["nobody", "silent", "master"])
def test_with_no_server_the_client_fails_in_seconds_naming_the_address(listener, monkeypatch):
    monkeypatch.setattr(
        client_module, "_GREETING_SECONDS", client_module._GREETING_SECONDS if listener == "nobody" else 0.5
    )
    port, began = free_port(), time.monotonic()
    listeners = {
        "nobody": socket.socket,
        "silent": lambda: socket.create_server(("127.0.0.1", port)),
        "master": lambda: SimulatorMaster(f"tcp://127.0.0.1:{port + 1}", f"tcp://127.0.0.1:{port}"),
    }
    with listeners[listener](), pytest.raises(ConnectionError, match=f"tcp://127.0.0.1:{port}"):
        TrainerClient(f"localhost:{port}").submit("w", **JOB).result()
    assert time.monotonic() - began < 30


def test_the_command_listens_on_loopback_and_refuses_more_or_a_taken_port(serve):
    server = serve()
    listening = [each.laddr for each in server.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [f"tcp://{host}:{port}" for host, port in listening] == [server.address]
    assert listening[0].ip == "127.0.0.1"
    for flags, message in ((["--port", listening[0].port], "already in use"), (["--host", "0.0.0.0"], "--insecure")):
        result = command("serve-trainer", *flags)
        assert (result.returncode, message in result.stderr) == (2, True)


def test_train_external_trains_only_the_listed_policies_that_have_data(serve):
    pole, pendulum = gymnasium.make("CartPole-v1"), gymnasium.make("Pendulum-v1")
    policies = {name: policy_for(pole) for name in ("pole", "unlisted", "no data", "no rows")}
    policies["pendulum"] = policy_for(pendulum, network_kwargs={"hidden": [7]})
    before = {name: policy.get_weights() for name, policy in policies.items()}
    batches = {"pole": JOB["rollouts"], "unlisted": JOB["rollouts"], "no rows": {"obs": []}}
    samples = SimpleNamespace(policy_batches=batches | {"pendulum": sample(pendulum, policies["pendulum"], 9)[0]})
    config = {"address": serve("--serial").address, "run_uid": 1, "policies_to_train": policies.keys() - {"unlisted"}}

    def moved():
        return {name for name, policy in policies.items() if not same(policy.get_weights(), before[name])}

    assert train_external(policies, samples, {"address": f"127.0.0.1:{free_port()}", "lr": 0}) == {}
    with pytest.raises(ValueError, match="'1_policy_pendulum' failed"):
        train_external(policies, batches | {"pendulum": JOB["rollouts"]}, config)
    with pytest.raises(ConfigError, match="Did you mean 'pole'"):
        train_external(policies, {"poll": JOB["rollouts"]}, {"run_uid": 1})
    assert not moved()
    info = train_external(policies, samples, config)
    assert moved() == info.keys() == {"pole", "pendulum"}
    assert list(info["pole"]) == "policy_loss value_loss entropy approx_kl clip_fraction explained_variance".split()  # noqa: SIM905


@pytest.mark.slow
def test_cartpole_is_learned_with_all_optimisation_done_by_the_service(serve):
    env, returns = gymnasium.make("CartPole-v1"), []
    policy = policy_for(env)
    config = {"address": serve().address, "run_uid": "r", "lr": [[0, 2e-3], [1e5, 2e-4]], "entropy_coef": 0}
    with torch_for_run(0):
        for number in range(100):
            rollouts, scores = sample(env, policy, 1500, number)
            train_external({"pole": policy}, {"pole": rollouts}, config)
            if statistics.fmean((returns := returns + scores)[-20:]) >= 475:
                break
    assert statistics.fmean(returns[-20:]) >= 475
