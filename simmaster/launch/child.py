"""What runs in a child process: take an entry point from the parent, call it, and report how it ended."""

import faulthandler
import pickle
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType

from simmaster.errors import explain

STACK_SIGNAL = signal.SIGUSR1


class _Stop(BaseException):
    """The parent asked this process to end. Raised so that `finally` blocks run."""


def main(descriptor: int, stack_descriptor: int) -> None:
    """Run the parent's entry point. The parent gets (True, its result) or (False, what went wrong)."""
    parent = Connection(descriptor)
    faulthandler.enable(stack_descriptor)
    faulthandler.register(STACK_SIGNAL, stack_descriptor)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # A background process group may still print.
    signal.signal(signal.SIGTERM, _stop)
    try:
        sys.argv[:] = parent.recv()
        parent.send((True, pickle.loads(parent.recv_bytes())()))
    except _Stop:
        sys.exit(128 + signal.SIGTERM)
    except (Exception, SystemExit) as error:
        with suppress(OSError):
            parent.send((False, explain(error)))
        sys.exit(error.code if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stop
