"""Measuring a training run of simmaster's."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import zmq

from simmaster import dumps
from simmaster.wire.client import ClientSockets, MasterEndpoint
from simmaster.wire.endpoints import Pipes

from speed.tables import Sample
from speed.watching import Run, running

SLOW_STEP_SECONDS = 0.1
_ENDLESS = {"run.steps": 10**12, "run.seconds": None, "run.stop_at_return": None}


def training(config: str, overrides: dict, **job: object) -> AbstractContextManager[Run]:
    """It never stops by itself."""
    job |= {"config": config, "overrides": overrides | _ENDLESS}
    return running(sys.executable, "train_simmaster.py", job)


def training_rate(config: str, overrides: dict, seconds: float, observation: object = None) -> Sample:
    """With an `observation` to send, a slow client takes part, and times its actions."""
    with training(config, overrides) as run, joined(run, observation) as latencies:
        sample = run.steady_rate(seconds)
    sample.latencies = latencies[1:]  # The first waits for the sockets to connect.
    return sample


def has_bf16(device: str) -> bool:
    from simmaster.policy import devices  # Here, since it imports torch.

    return devices.has_bf16(devices.choose_device(device))


def joined(run: Run, observation: object) -> AbstractContextManager[list[float]]:
    """See `training_rate`."""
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
