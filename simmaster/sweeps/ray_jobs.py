"""Placing a sweep's jobs on a Ray cluster. Each Ray actor holds an ordinary child process."""

import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from simmaster.launch.bootstrap import Ending
from simmaster.launch.pickling import call_pickled, import_path, pickle_for_child
from simmaster.simulators.ray_cluster import describe_loss
from simmaster.sweeps.jobs import Demand, LocalJob, SweepJob, ThisMachine


class RayNodes(ThisMachine):
    """The cluster that this process has joined. Ray queues each job until a node has its cores, RAM and GPU."""

    assigns_gpus = True

    def __init__(self) -> None:
        resources = ray.cluster_resources()
        self.cores, self.gpus, self.ram = max(1, int(resources.get("CPU", 0))), int(resources.get("GPU", 0)), math.inf

    def start(self, name: str, call: Callable[[], object], demand: Demand) -> SweepJob:
        wanted = {"num_cpus": demand.cores, "num_gpus": demand.gpus, "memory": demand.ram or None}
        actor: Any = ray.remote(_JobActor).options(max_concurrency=2, **wanted).remote()
        return _RayJob(actor, actor.run.remote(name, pickle_for_child(call), import_path(), str(Path.cwd())))


class _RayJob:
    def __init__(self, actor: Any, ending: Any) -> None:
        self._actor, self._ending = actor, ending

    def poll(self) -> Ending | None:
        if not ray.wait([self._ending], timeout=0)[0]:
            return None
        try:
            return Ending(*ray.get(self._ending))
        except RayError as error:
            return Ending(failure=describe_loss(error))

    def interrupt(self) -> None:
        self._actor.interrupt.remote()

    def kill(self) -> None:
        with suppress(RayError):
            ray.kill(self._actor)


class _JobActor:
    def __init__(self) -> None:
        self._is_interrupted = False

    def run(self, name: str, call: bytes, path: Sequence[str], folder: str) -> tuple[Any, str | None]:
        """Make a pickled call in a child, with the sweep's import `path` and, if it is here, its working `folder`."""
        sys.path += [each for each in path if each not in sys.path]
        with suppress(OSError):
            os.chdir(folder)
        job = LocalJob(name, partial(call_pickled, call))
        while not job.wait():
            if self._is_interrupted:
                job.interrupt()
                self._is_interrupted = False
            time.sleep(0.1)
        job.kill()
        return job.result, job.failure and f"on {socket.gethostname()}, {job.failure}"

    def interrupt(self) -> None:
        self._is_interrupted = True
