"""What runs in a child process: take an entry point from the parent, call it, and report how it ended."""

import faulthandler
import pickle
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NamedTuple

from simmaster.errors import FatalError, explain

STACK_SIGNAL = signal.SIGUSR1


class Ending(NamedTuple):
    """What a child tells its parent at last. See the attributes of `Process`."""

    result: Any = None
    failure: str | None = None
    is_fatal: bool = False


class _Stop(BaseException):
    """The parent asked this process to end. Raised so that `finally` blocks run."""


def main(descriptor: int, stack_descriptor: int) -> None:
    """Run the parent's entry point, and send back an `Ending`."""
    parent = Connection(descriptor)
    faulthandler.enable(stack_descriptor)
    faulthandler.register(STACK_SIGNAL, stack_descriptor)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # A background process group may still print.
    signal.signal(signal.SIGTERM, _stop)
    try:
        _call(parent)
    except _Stop:
        sys.exit(128 + signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _call(parent: Connection) -> None:
    try:
        sys.argv[:] = parent.recv()
        parent.send(Ending(pickle.loads(parent.recv_bytes())()))
    except (Exception, SystemExit) as error:
        with suppress(OSError):
            parent.send(Ending(None, explain(error) or repr(error), isinstance(error, FatalError)))
        sys.exit(error.code if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stop
