"""Torch's settings for the threads that we own, leaving the caller's alone."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def prepare_thread() -> None:
    """Make the calling thread compute on one core, and round denormals, which are very slow, to zero."""
    torch.get_num_threads()  # A thread's first call takes the latest setting of any thread. Get that over with.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one core, then restore the count: any thread's setting is also the default for new threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
