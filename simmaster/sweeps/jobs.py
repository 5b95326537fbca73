"""A sweep's child processes: what they do, and starting and stopping them on this machine."""

import logging
import math
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from simmaster.errors import ConfigError, Interrupted
from simmaster.launch.bootstrap import Ending
from simmaster.launch.limits import free_ram, usable_cores
from simmaster.launch.process import Process
from simmaster.runtime.callbacks import Run
from simmaster.runtime.train import train
from simmaster.tools.check import check

OUTPUT = "output.log"


class Demand(NamedTuple):
    """What one run takes. It has `gpus_seen` if it would compute on one of the GPUs that it can see."""

    ram: int = 0
    gpus_seen: int = 0
    cores: float = 1
    gpus: float = 0


def dry_run(config: Mapping[str, Any]) -> Demand:
    """Build a config's environment and policies, and return what a run of it would take."""
    _print_to(Path(os.devnull))
    findings = check(config, {}, play=False)
    import torch

    gpus = torch.cuda.device_count() if findings["device"].startswith("cuda") else 0
    return Demand(findings["memory_bytes"]["total"], gpus)


def train_until(config: Mapping[str, Any], steps: float = math.inf, seconds: float = math.inf) -> None:
    """Train, with the output in the run's folder, and stop early at `steps` or `seconds` in all."""

    def stop_when_due(run: Run, metrics: dict[str, Any]) -> None:
        if metrics["steps"] >= steps or metrics["seconds"] >= seconds:
            run.stop()

    if not (folder := Path(config["run"]["dir"])).is_dir():
        raise ConfigError(f"{folder} is not on this machine. A sweep's folder must be one that all the nodes share.")
    _print_to(folder / OUTPUT)
    with suppress(Interrupted):  # Its summary says so.
        train(config, callbacks=[stop_when_due], progress=True)


def _print_to(file: Path) -> None:
    with file.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    logging.basicConfig(format="simmaster: %(message)s")
    logging.getLogger("simmaster").setLevel(logging.INFO)


class SweepJob(Protocol):
    def poll(self) -> Ending | None:
        """Return how the job ended, or None if it has not."""

    def interrupt(self) -> None:
        """Ask a run to save and stop."""

    def kill(self) -> None:
        """End it and all its processes at once, if they are still there."""


class LocalJob(Process):
    def poll(self) -> Ending | None:
        return Ending(self.result, self.failure) if self.wait() else None

    def interrupt(self) -> None:
        if not self.wait():
            os.kill(self.pid, signal.SIGTERM)


class ThisMachine:
    """Where a sweep's jobs run unless it uses Ray. It leaves sharing out the GPUs to its caller."""

    assigns_gpus = False

    def __init__(self) -> None:
        self.cores: int = usable_cores()
        self.ram: float = free_ram()
        self.gpus = 0
        """The GPUs that are known of before any job has looked."""

    def start(self, name: str, call: Callable[[], object], demand: Demand) -> SweepJob:
        return LocalJob(name, call)
