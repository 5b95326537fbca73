"""Turning SIGINT, SIGTERM and other signals into an orderly stop."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from simmaster.errors import Interrupted

_FATAL_BY_DEFAULT = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
"""Signals from terminals and schedulers. Any that the program handles or ignores, as under nohup, is left alone."""
_ECHO_SECONDS = 0.1  # `timeout` and some launchers deliver one signal twice.


class Signals:
    """Records signals inside a `with` block on the main thread, so that `check` can raise at a safe moment.

    A second Ctrl-C goes to the previous handler. Any other second signal raises at once if `check` has not yet
    raised for the first, as when an environment hangs on this thread.
    """

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._number: int | None = None
        self._when = 0.0
        self._raised = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            numbers += [number for number in _FATAL_BY_DEFAULT if signal.getsignal(number) == signal.SIG_DFL]
            self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if error is None:
            self.check()  # A signal during the clean-up must still stop the caller.

    def check(self) -> None:
        """Raise `Interrupted` if a signal has come."""
        if self._number is not None:
            self._raised = True
            raise Interrupted(self._number)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._number is None:
            self._number, self._when = number, time.monotonic()
        elif time.monotonic() - self._when < _ECHO_SECONDS:
            return
        elif number == signal.SIGINT:
            previous = self._previous[number]
            (previous if callable(previous) else signal.default_int_handler)(number, frame)
        elif not self._raised and number != signal.SIGXCPU:  # The kernel repeats that one every second.
            self.check()
