"""`SupervisedChild`: remote method calls on an object in a child process, with crash and hang detection."""

import math
import multiprocessing
import pickle
import select
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from simmaster.errors import SimmasterError
from simmaster.launch.bootstrap import end_if_asked
from simmaster.launch.countdown import Countdown
from simmaster.launch.process import Process, stop_all
from simmaster.wire.messages import PULSE_SECONDS

_HEARTBEAT = b""
_WATCH_SECONDS = 0.2


class ChildError(SimmasterError):
    """A child process has ended. The error's text says why."""

    was_killed = False


class ChildTimeout(ChildError):
    """A child process has been silent for too long, but is still running. The error's text is its stack trace."""


class CallPipe:
    """One end of the pipe between a `SupervisedChild` and its parent. The child's `build` receives the child's end."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._poller, self._last_heartbeat = connection, select.poll(), time.monotonic()
        self._poller.register(connection, select.POLLIN)

    def has_message(self, seconds: float = 0.0) -> bool:
        """Return whether the other end has sent something, or closed, within `seconds`."""
        return bool(self._poller.poll(1000 * seconds))

    def heartbeat(self) -> None:
        """Tell the parent that the child is making progress, and exit if the parent has asked it to stop."""
        end_if_asked()
        if (now := time.monotonic()) - self._last_heartbeat > PULSE_SECONDS:
            self._last_heartbeat = now
            self.connection.send_bytes(_HEARTBEAT)


class SupervisedChild(Process):
    """A child process that calls `build`, runs the resulting object's methods on request, and closes it at exit.

    `send` and `receive` block, and use no thread. `submit`, `poll` and `call` add a time limit, and so need a thread:
    a frozen child would neither read a long request nor finish a long reply.
    The child ends if a method raises, or if no call comes for `patience` seconds. A method that pickles its own
    result returns that as a `memoryview`.
    """

    def __init__(self, name: str, build: Callable[[CallPipe], object], patience: float = math.inf) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            super().__init__(name, partial(_serve, build, theirs.fileno(), patience), [theirs.fileno()])
        self._calls, self._unanswered, self._pipe_in_use = CallPipe(ours), 0, threading.Lock()
        self._timeout, self._silence = math.inf, Countdown(math.inf)
        self._submitted: futures.Future[Any] | None = None

    def send(self, request: bytes, *raw: bytes) -> None:
        """Start a call, given as the pickle of (the method's name, *its arguments). `raw` fills in for each `...`."""
        self._unanswered += 1
        with suppress(OSError):  # `receive` says why the child has ended.
            for frame in (request, *raw):
                self._calls.connection.send_bytes(frame)

    def receive(self) -> bytes:
        """Wait for the pickled result of the latest call, or raise a `ChildError`. Earlier results are dropped."""
        with suppress(EOFError, OSError):
            while True:
                if not self._calls.has_message(_WATCH_SECONDS):
                    if self.wait():  # The child's own children may hold the pipe open.
                        break
                elif (message := self._calls.connection.recv_bytes()) == _HEARTBEAT:
                    self._silence = Countdown(self._timeout)
                else:
                    self._unanswered -= 1
                    if not self._unanswered:
                        return message
        self.wait(5)
        raise self._error()

    @property
    def is_busy(self) -> bool:
        return self._submitted is not None

    def submit(self, method: str, *arguments: object, timeout: float = math.inf) -> None:
        """Start a call without waiting. `poll` raises after `timeout` seconds with no result and no heartbeat."""
        self._timeout, self._silence, future = timeout, Countdown(timeout), futures.Future[Any]()

        raw = [each for each in arguments if isinstance(each, bytes)]  # Pickling would copy these, which may be large.
        request = method, *(... if isinstance(each, bytes) else each for each in arguments)

        def call() -> None:
            try:
                with self._pipe_in_use:
                    self.send(pickle.dumps(request), *raw)
                    future.set_result(pickle.loads(self.receive()))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=call, name="simmaster-call", daemon=True).start()
        self._submitted = future

    def poll(self, seconds: float = 0.0) -> Any:
        """Return the submitted call's result if it comes within `seconds`, else None. It may raise a `ChildError`."""
        if (future := self._submitted) is None:
            if self.wait():
                raise self._error()
        elif futures.wait([future], seconds).done:
            self._submitted = None
            return future.result()
        elif self._silence.expired():
            raise ChildTimeout(self.stack())
        return None

    def call(self, method: str, *arguments: object, timeout: float, check: Callable[[], None] = lambda: None) -> Any:
        """Submit a call and wait for its result. `check` is called often meanwhile, and may raise."""
        self.submit(method, *arguments, timeout=timeout)
        while (result := self.poll(0.05)) is None and self.is_busy:
            check()
        return result

    def close(self) -> None:
        stop_all([self])

    def kill(self) -> None:
        super().kill()
        if self._pipe_in_use.acquire(timeout=1):  # Never close the descriptor under a call's thread.
            self._calls.connection.close()
            self._pipe_in_use.release()

    def _error(self) -> ChildError:
        error = ChildError(self.failure or "it was stopped")
        error.was_killed = self.was_killed
        return error


def _serve(build: Callable[[CallPipe], object], descriptor: int, patience: float) -> None:
    with Connection(descriptor) as connection:
        target = build(parent := CallPipe(connection))
        try:
            while True:
                idle = Countdown(patience)
                while not parent.has_message(_WATCH_SECONDS):
                    end_if_asked()
                    if idle.expired():
                        raise SimmasterError(f"it has had no master for {patience:g} s.")
                _answer(target, connection)
        finally:
            if hasattr(target, "close"):
                target.close()


def _answer(target: object, connection: Connection) -> None:
    method, *arguments = connection.recv()
    result = getattr(target, method)(*[connection.recv_bytes() if each is ... else each for each in arguments])
    connection.send_bytes(result if isinstance(result, memoryview) else pickle.dumps(result))


class InlineChild:
    """Stands in for a `SupervisedChild` on the caller's thread, for a debugger: no time limits, and raw exceptions."""

    is_busy = is_fatal = False

    def __init__(self, target: Any) -> None:
        self._target, self._result = target, None
        self.close = self.kill = target.close

    def submit(self, method: str, *arguments: object, timeout: float = math.inf) -> None:
        self._result = self.call(method, *arguments)

    def poll(self, seconds: float = 0.0) -> Any:
        result, self._result = self._result, None
        return result

    def call(self, method: str, *arguments: object, timeout: float = math.inf) -> Any:
        return getattr(self._target, method)(*arguments)
