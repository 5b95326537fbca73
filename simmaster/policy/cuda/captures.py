"""A lock that keeps a CUDA graph capture from overlapping gradient steps, other captures or a graph's destruction.

Torch allows one capture at a time, and destroying any graph spoils the capture that is under way. In torch 2.11 a
capture also takes over the GPU's random generator, so noise in another thread's loss or environment would raise.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

lock = threading.Condition()
"""Held while a graph is captured, replayed or destroyed."""
_waiting: set[threading.Thread] = set()  # The threads that want to capture.
_holding_off: set[threading.Thread] = set()


@contextmanager
def alone(patience: float | None = None) -> Iterator[bool]:
    """Enclose a capture: wait until no other thread holds captures off, then hold the lock with the GC disabled.

    It yields false if that took more than `patience` seconds.
    """
    thread = threading.current_thread()
    with lock:
        was_holding_off = thread in _holding_off
        allow()
        _waiting.add(thread)
        try:
            is_alone = lock.wait_for(lambda: not _holding_off, patience)
        finally:
            _waiting.remove(thread)
            if was_holding_off:
                _holding_off.add(thread)
            lock.notify_all()
        was_collecting = gc.isenabled()
        gc.disable()  # Garbage may hold a graph of the user's, which knows nothing of the lock.
        try:
            yield is_alone
        finally:
            if was_collecting:
                gc.enable()


def hold_off(device: torch.device) -> None:
    """On a GPU, wait for pending captures, then block new ones until this thread calls this again or `allow`."""
    if device.type != "cuda":
        return
    with lock:
        allow()
        lock.wait_for(lambda: not _waiting)
        _holding_off.add(threading.current_thread())


def allow() -> None:
    """Stop blocking CUDA graph captures for this thread."""
    with lock:
        _holding_off.discard(threading.current_thread())
        lock.notify_all()
