"""Waiting on conditions, and reading what a run left."""

import json
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil
import safetensors
import zmq

from simmaster import dumps, loads


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.01)
    return result


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def free_port():
    """A loopback port that is free, as is the next. No outgoing connection can take them: they lie below its range."""
    lowest = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    while True:
        port = 10_000 + 2 * secrets.randbelow((max(lowest, 20_000) - 10_000) // 2)
        with socket.socket() as first, socket.socket() as second, suppress(OSError):
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port


class PlainClient:
    """A simulator of the plain forms, played by hand."""

    open = []  # Until their context is destroyed: a collected socket would drop what it has not yet sent.

    def __init__(self, context, pipes, ident=b"plain", connect_dealer=True):
        self.ident, self.push, self.dealer = ident, context.socket(zmq.PUSH), context.socket(zmq.DEALER)
        self.push.linger = self.dealer.linger = 0
        PlainClient.open[:] = [self, *(c for c in self.open if not c.push.closed)]
        self.dealer.identity = ident
        self.push.connect(pipes[0])
        if connect_dealer:
            self.dealer.connect(pipes[1])

    def send(self, *fields):
        self.push.send(dumps([self.ident, *fields]))

    def receive_bytes(self):
        assert self.dealer.poll(60_000), "no reply"
        return self.dealer.recv()

    def receive(self):
        return loads(self.receive_bytes())

    def ask(self, *fields):
        self.send(*fields)
        return self.receive()


def lines(run_dir, log):
    path = Path(run_dir, f"{log}.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def summary(run_dir):
    return json.loads(Path(run_dir, "summary.json").read_text())


def checkpoint(run_dir, name=None):
    """The tensors and facts of the latest checkpoint, or of the named one."""
    folder = Path(run_dir, "checkpoints")
    with safetensors.safe_open(folder / name if name else max(folder.glob("step-*")), "pt") as file:
        assert file.metadata()["format"] == "1"
        return {key: file.get_tensor(key) for key in file.keys()}, json.loads(file.metadata()["run"])  # noqa: SIM118


def trained_policy(run_dir):
    """The policy, rebuilt from the latest checkpoint alone."""
    from simmaster.config.loading import load_config
    from simmaster.config.yaml_text import Document
    from simmaster.policy.policy import Policy
    from simmaster.wire.spaces import Spaces

    tensors, facts = checkpoint(run_dir)
    config = load_config(Document(facts["config"], "checkpoint").value, {"env.id": "unused"})
    policy, prefix = Policy(Spaces.build(facts["spaces"]["default"]), config.policy), "default/policy."
    policy.load_state_dict({key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)})
    return policy.requires_grad_(False)
