"""The watchdog: it notices that the master's or a learner's thread is stuck, as in a hook or a loss that hangs."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from simmaster.launch.countdown import Countdown

STUCK_SECONDS = 600.0
_LOOK_SECONDS = 0.005


class _Watched:
    def __init__(self, name: str, progress: Callable[[], object], seconds: float) -> None:
        self.name, self.seconds, self.progress = name, seconds, progress
        self._last, self._countdown = progress(), Countdown(seconds)

    def is_stuck(self) -> bool:
        if (now := self.progress()) != self._last:
            self._last, self._countdown = now, Countdown(self.seconds)
        return self._countdown.expired()


class Watchdog:
    """Finds threads that make no progress. A thread cannot be killed, so a stuck one is reported and left behind."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._watched: dict[threading.Thread, _Watched] = {}

    def watch(self, thread: threading.Thread, name: str, progress: Callable[[], object]) -> None:
        """Watch a thread, which counts as stuck if `progress` returns the same for too long."""
        self._watched[thread] = _Watched(name, progress, self._seconds)

    def shorten(self, seconds: float) -> None:
        """Lower every thread's time limit to `seconds`."""
        for thread, watched in list(self._watched.items()):
            if seconds < watched.seconds:
                self._watched[thread] = _Watched(watched.name, watched.progress, seconds)

    def stuck(self) -> Iterator[str]:
        """Yield a message, with the stack, for each thread that is stuck."""
        for thread, watched in self._watched.items():
            if thread.is_alive() and watched.is_stuck() and (frame := sys._current_frames().get(thread.ident or 0)):
                stack = "".join(traceback.format_stack(frame)).rstrip()
                yield f"the {watched.name} has been stuck for {watched.seconds:g} s. It is here:\n{stack}"

    def wait(self, thread: threading.Thread, done: Callable[[], bool] = lambda: False) -> None:
        """Wait until `done()`, or until the thread has ended or is stuck."""
        while thread.is_alive() and not done() and not self._watched[thread].is_stuck():
            time.sleep(_LOOK_SECONDS)
