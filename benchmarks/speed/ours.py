"""Measuring a training run of simmaster's."""

import json
import math
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import zmq

from simmaster import dumps
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.endpoints import Pipes

from speed.tables import Sample
from speed.versions import TODAY, Version
from speed.watching import Run, running, started
from speed.work import Work

SLOW_STEP_SECONDS = 0.1
_ENDLESS = {"run.steps": 10**12, "run.seconds": None, "run.stop_at_return": None}


def training(
    config: str | dict, overrides: dict, version: Version = TODAY, compile_first: bool = True, **job: object
) -> AbstractContextManager[Run]:
    """Start a run that never stops by itself. With `compile_first` it compiles what it can before its first step."""
    job |= {"config": config, "overrides": overrides | _ENDLESS, "compile_first": compile_first}
    return running(sys.executable, "train_simmaster.py", job, version.variables)


def training_rate(work: Work, seconds: float, version: Version = TODAY, observation: object = None) -> Sample:
    """Measure steps a second. With an `observation` to send, a slow client takes part, and times its actions."""
    with training(work.config, work.overrides, version) as run, joined(run, observation) as latencies:
        sample = run.steady_rate(seconds)
    sample.latencies = latencies[1:]  # The first waits for the sockets to connect.
    return sample


@cache
def warm_caches(version: Version) -> None:
    """Train to the first update, so that later runs find the kernels and Python's bytecode compiled."""
    with training("cartpole.yaml", {"run.device": "cpu"}, version) as run:
        run.wait_for(bool)


def time_to_score(work: Work, score: float, version: Version, variables: Mapping[str, str] | None = None) -> Sample:
    """Time the `train` command from its start until it has the score. That is infinite if its steps run out first."""
    overrides = work.overrides | {"run.stop_at_return": score, "run.dir": "run"}
    command = [sys.executable, "-m", "simmaster", "train", "--config", work.config]
    command += [f"{key}={value}" for key, value in overrides.items()]
    began = time.time()
    with started(version.name, command, {**version.variables, **(variables or {})}) as run:
        run.wait_for_end()
        ended, summary = time.time(), json.loads(Path(run.folder, "run", "summary.json").read_text())
        stopped = Path(run.folder, "run", "metrics.jsonl").stat().st_mtime  # Its last line is written as it stops.
    details = {
        "steps": summary["steps"],
        "steps_a_second": summary["steps_per_second"],
        "seconds_to_exit": ended - began,
    }
    return Sample(stopped - began if summary["stop_reason"] == "stop_at_return" else math.inf, details=details)


def has_bf16(device: str) -> bool:
    from simmaster.policy import devices  # Here, since it imports torch.

    return devices.has_bf16(devices.choose_device(device))


def joined(run: Run, observation: object) -> AbstractContextManager[list[float]]:
    """Add a slow client that sends this observation, if there is one, and yield the times that its actions take."""
    return nullcontext([]) if observation is None else _slow_client(run, observation)


@contextmanager
def _slow_client(run: Run, observation: object) -> Iterator[list[float]]:
    run.wait_for(bool)
    [folder] = [path.parent for path in Path(run.folder).glob("*/c2s")]
    latencies, leaving = [], threading.Event()

    def play() -> None:
        with zmq.Context() as context:
            line = ClientSockets(context, MasterEndpoint(Pipes(f"ipc://{folder}/c2s", f"ipc://{folder}/s2c")), b"slow")
            while not leaving.wait(SLOW_STEP_SECONDS):
                message, began = dumps([b"slow", observation, 0.0, False]), time.monotonic()
                line.send(message)
                while not leaving.is_set():
                    if line.receive(0.1) is not None:
                        latencies.append(time.monotonic() - began)
                        break
            context.destroy()

    (thread := threading.Thread(target=play)).start()
    try:
        yield latencies
    finally:
        leaving.set()
        thread.join()
