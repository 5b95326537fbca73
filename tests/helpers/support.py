"""Starting small runs, waiting on conditions, and reading what a run left."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext, suppress
from copy import deepcopy
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors
import zmq
from toys import toy

from simmaster import dumps, loads, train
from simmaster.config.loading import load_config
from simmaster.envs.building import build_group
from simmaster.envs.from_config import open_builder
from simmaster.envs.group import Experiment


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

    def __init__(self, context, pipes, ident=b"plain", connect_dealer=True):
        self.ident, self.push, self.dealer = ident, context.socket(zmq.PUSH), context.socket(zmq.DEALER)
        self.push.linger = self.dealer.linger = 0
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
        return {key: file.get_tensor(key) for key in file.keys()}, json.loads(file.metadata()["run"])  # noqa: SIM118


@contextmanager
def on_one_core():
    """Keep to this worker's core. Threads that pass the interpreter lock between cores take half as long again."""
    cores, worker = sorted(os.sched_getaffinity(0)), os.environ.get("PYTEST_XDIST_WORKER", "gw0")
    os.sched_setaffinity(0, [cores[int(worker[2:]) % len(cores)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run_toy(name, steps, settings=None, callbacks=(), **kwargs):
    """Train quickly on a toy, or on any `env.id`, in this process unless `settings` says otherwise."""
    quick = {"env.count": 8, "algorithm.segment_steps": 16, "algorithm.epochs": 4, "algorithm.lr": 5e-3}
    env = {"id": toy(name) if isinstance(name, str) and name.isidentifier() else name, "kwargs": kwargs}
    alone = not any(key.startswith(("simulators", "run.deterministic")) for key in settings or {})
    with on_one_core() if alone else nullcontext():
        config = {"env": env, "run.steps": steps, "simulators.processes": 0}
        return train(config, {**quick, **(settings or {})}, callbacks)


def until(condition):
    """A callback that stops the run once the condition holds."""

    def callback(run, metrics):
        assert metrics["seconds"] < 120, "waited in vain"
        if condition():
            run.stop()

    return callback


def onnx_runner(run_dir):
    """Export a run, and give a function from named inputs to named outputs."""
    import onnxruntime

    from simmaster import export

    export(run_dir, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


@contextmanager
def group_of(env_id, numbers=(0,), incarnation=0, env=None, **experiment):
    with (
        open_builder(load_config({"env": {"id": env_id, **(env or {})}}).env) as builder,
        closing(build_group(Experiment(builder, **experiment), numbers, incarnation)) as group,
    ):
        yield group


def step(group, action=0):
    """A copy, since the group uses its arrays again."""
    return deepcopy(group.step({"": np.full(group.size, action)}))


@contextmanager
def running(*overrides, **options):
    """The real command, training in `out` for ever on environments that have children of their own."""
    endless = [f"env.id={toy('Parent')}", "env.kwargs.folder=.", "env.count=4", "run.steps=1e9", "run.dir=out"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with psutil.Popen([sys.executable, "-m", "simmaster.run", *endless, *overrides], **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "simmaster", *map(str, arguments)], capture_output=True, text=True)


def slow(*values):
    """Parameters that only `-m slow` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
