"""The child's side of `Process`: receive a function from the parent, call it, and report how it ended."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any, NamedTuple

from simmaster.errors import FatalError, explain

STACK_SIGNAL = signal.SIGUSR1
_WAKE_SIGNAL = signal.SIGURG  # It is harmless whatever a library does with signals, since by default it is ignored.


class Ending(NamedTuple):
    """A child's last message to its parent. The fields become the attributes of `Process`."""

    result: Any = None
    failure: str | None = None
    is_fatal: bool = False
    was_killed: bool = False


class _Stop(BaseException):
    """The parent asked this process to end. Raised so that `finally` blocks run."""


class _State:
    """This process's pipe to its parent, if it has one, and whether the parent has asked it to end.

    The request comes by the pipe and not as SIGTERM, which libraries such as SDL take over or ignore.
    """

    parent: Connection | None = None
    is_asked_to_end = False
    is_ending = False


def main(descriptor: int, stack_descriptor: int) -> None:
    """Run the parent's entry point, and send back an `Ending`."""
    _State.parent = parent = Connection(descriptor)
    faulthandler.enable(stack_descriptor)
    faulthandler.register(STACK_SIGNAL, stack_descriptor)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # A background process group may still print.
    signal.signal(signal.SIGTERM, _on_signal)
    signal.signal(_WAKE_SIGNAL, _on_signal)
    try:
        _call(parent)
        _State.is_ending = True
    except _Stop:
        sys.exit(128 + signal.SIGTERM)
    finally:
        signal.signal(_WAKE_SIGNAL, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def end_if_asked() -> None:
    """Exit cleanly, by raising, if asked to stop. Loops must poll this, since a library may swallow the signal."""
    if _State.is_asked_to_end:
        _State.is_ending = True
        raise _Stop


def close_all(environments: Iterable[Any]) -> None:
    """Close every environment, even if one raises. During shutdown, ask the parent for time to close each."""
    with ExitStack() as closing:
        for env in environments:
            closing.callback(_close, env)


def _close(env: Any) -> None:
    _tell_parent(int(getattr(env, "num_envs", 1)))
    try:
        env.close()
    finally:
        _tell_parent(0)


def _tell_parent(closing: int) -> None:
    if _State.parent is not None and _State.is_ending:
        with suppress(OSError):
            _State.parent.send(closing)


def _call(parent: Connection) -> None:
    try:
        sys.argv[:] = parent.recv()
        job = parent.recv_bytes()
        threading.Thread(target=_await_request, args=(parent.fileno(),), name="simmaster-stop", daemon=True).start()
        parent.send(Ending(pickle.loads(job)()))
    except (Exception, SystemExit) as error:
        with suppress(OSError):
            cause = explain(error) or repr(error)
            parent.send(Ending(None, cause, isinstance(error, FatalError), _follows_a_kill(error)))
        sys.exit(error.code if isinstance(error, SystemExit) and not isinstance(error.code, str) else 1)


def _follows_a_kill(error: BaseException | None) -> bool:
    """Return whether an error stems from SIGKILL ending one of this process's own children."""
    return error is not None and (getattr(error, "was_killed", None) is True or _follows_a_kill(error.__context__))


def _await_request(descriptor: int) -> None:
    with suppress(OSError):
        if os.read(descriptor, 64):
            _State.is_asked_to_end = True
            signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_SIGNAL)  # It ends any call that waits.


def _on_signal(number: int, frame: FrameType | None) -> None:
    _State.is_asked_to_end |= number == signal.SIGTERM
    if not _State.is_ending:
        end_if_asked()
