"""A lock that keeps a CUDA graph capture from overlapping gradient steps, other captures or a graph's destruction.

Torch allows one capture at a time, and destroying any graph spoils the capture that is under way. In torch 2.11 a
capture also takes over the GPU's random generator, so dropout or noise in another thread's loss would raise.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

lock = threading.Condition()
"""Held while a graph is captured or destroyed."""
_waiting: set[threading.Thread] = set()  # The threads that want to capture.
_learning: set[threading.Thread] = set()  # The threads that are in a gradient step.


@contextmanager
def alone() -> Iterator[None]:
    """Enclose a capture: wait until no learner is in a gradient step, then hold the lock with the GC disabled."""
    with lock:
        _waiting.add(threading.current_thread())
        try:
            lock.wait_for(lambda: not _learning)
        finally:
            _waiting.remove(threading.current_thread())
            lock.notify_all()
        was_collecting = gc.isenabled()
        gc.disable()  # Garbage may hold a graph of the user's, which knows nothing of the lock.
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def hold_off() -> None:
    """Wait for pending CUDA graph captures, then block new ones until this thread calls this again or `allow`."""
    with lock:
        allow()
        lock.wait_for(lambda: not _waiting)
        _learning.add(threading.current_thread())


def allow() -> None:
    """Stop blocking CUDA graph captures for this thread."""
    with lock:
        _learning.discard(threading.current_thread())
        lock.notify_all()
