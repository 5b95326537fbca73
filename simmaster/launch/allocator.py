"""Tuning glibc's malloc to keep freed RAM for the next step, instead of returning it to the kernel.

Each step allocates and frees the same few large buffers. By default glibc unmaps them, and faulting
them in again takes a tenth of an Atari run's time, or far more in some virtual machines.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_KEEP = {_M_TRIM_THRESHOLD: 1 << 30, _M_TOP_PAD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20}
# Where glibc's own thresholds settle once a program has freed a large block. They cannot be read back.
_USUAL = {_M_TRIM_THRESHOLD: 64 << 20, _M_TOP_PAD: 128 << 10, _M_MMAP_THRESHOLD: 32 << 20}
_keeping: list[ctypes.CDLL] = []


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    """Make malloc keep freed RAM until the block ends. It does nothing without glibc, or if the user tuned malloc."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "TOP_PAD", "MMAP_THRESHOLD")
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    _set(libc, _KEEP)
    _keeping.append(libc)
    try:
        yield
    finally:
        _keeping.remove(libc)
        if not _keeping:  # Runs on several threads may overlap.
            _set(libc, _USUAL)
        libc.malloc_trim(0)


def release_freed_memory() -> None:
    """Return the RAM held by `freed_memory_kept` to the kernel. Call it on a thread after a peak in its usage."""
    if libc := next(iter(_keeping), None):
        _set(libc, _USUAL | {_M_TRIM_THRESHOLD: 0})
        bytearray(1 << 20)  # Only freeing a large block shrinks a thread's own heap.
        libc.malloc_trim(0)
        _set(libc, _KEEP)


def _set(libc: ctypes.CDLL, options: dict[int, int]) -> None:
    for option, value in options.items():
        libc.mallopt(option, value)
