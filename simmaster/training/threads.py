"""Torch's settings for the threads that we own, leaving the caller's alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
_counts_before: list[int] = []  # One for each run under way.


def prepare_thread() -> None:
    """Make the calling thread compute on one core, and round denormals, which are very slow, to zero."""
    torch.get_num_threads()  # A thread's first call takes the latest setting of any thread. Get that over with.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one core, then restore the count: any thread's setting is also the default for new threads."""
    with _lock:
        # While another run is under way, the count that this thread sees may be that run's doing.
        before = _counts_before[0] if _counts_before else torch.get_num_threads()
        _counts_before.append(before)
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_counts_before.pop())
