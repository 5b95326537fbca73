"""The Ray actor that runs one simulator's `Process` on a node."""

import socket
import sys
import time
from collections.abc import Sequence
from functools import partial

from simmaster.launch.pickling import call_pickled
from simmaster.launch.process import Process, stop_all
from simmaster.wire.client import MasterEndpoint
from simmaster.wire.keys import ClientKeys, KeyPair


class SimulatorActor:
    """Runs one simulator in a child process, so that it can report the cause of a crash or the stack of a hang."""

    def __init__(self) -> None:
        self._pair = KeyPair.new()  # Made on the node, since Ray does not encrypt what it carries.
        self._process: Process | None = None

    def public_key(self) -> bytes:
        return self._pair.public

    def run(
        self, name: str, job: bytes, path: Sequence[str], endpoint: MasterEndpoint, master: bytes, incarnation: int
    ) -> tuple[str, bool, bool]:
        """Run a pickled job until it ends, and return its `Failure` as a tuple. `path` is appended to `sys.path`."""
        sys.path += [folder for folder in path if folder not in sys.path]
        endpoint = endpoint._replace(keys=ClientKeys(self._pair, master))
        self._process = process = Process(name, partial(call_pickled, job, endpoint, incarnation))
        while not process.wait():
            time.sleep(0.1)
        return f"on {socket.gethostname()}, {process.failure}", process.is_fatal, process.was_killed

    def stack(self) -> str:
        return self._process.stack() if self._process else "(it has not been started)"

    def stop(self) -> None:
        stop_all([self._process] if self._process else [])
