"""Torch's settings for the threads that we own, leaving the caller's alone."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_lock = threading.Lock()
_before: list[tuple[int, torch.Tensor]] = []  # One for each run under way.


def prepare_thread() -> None:
    """Make the calling thread compute on one core, and round denormals, which are very slow, to zero."""
    torch.get_num_threads()  # A thread's first call takes the latest setting of any thread. Get that over with.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def take_own_stream(device: torch.device, urgent: bool = False) -> None:
    """On a GPU, give the calling thread a stream, so that acting does not queue behind learning."""
    if device.type == "cuda":
        stream = torch.cuda.Stream(device, priority=-int(urgent))  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.default_stream(device))  # The weights were put there by that one.
        torch.cuda.set_stream(stream)


@contextmanager
def torch_borrowed(seed: int) -> Iterator[None]:
    """Compute on one core and seed the CPU's generator, for the user's modules; then restore both.

    The generator is the whole process's, and any thread's count is also the default for new threads.
    """
    with _lock:
        # While another run is under way, what this thread sees may be that run's doing.
        _before.append(_before[0] if _before else (torch.get_num_threads(), torch.get_rng_state()))
        torch.set_num_threads(1)
        if len(_before) == 1:  # Or an evaluation in a callback would make the run's draws start again.
            torch.default_generator.manual_seed(seed % 2**63)
    try:
        yield
    finally:
        with _lock:
            threads, generator = _before.pop()
            torch.set_num_threads(threads)
            if not _before:
                torch.set_rng_state(generator)


@contextmanager
def repeatable_on_gpu() -> Iterator[None]:
    """Make CUDA choose kernels whose results repeat, or warn where it has none; then restore the settings."""
    strict, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    tunes, workspace = torch.backends.cudnn.benchmark, os.environ.get(_WORKSPACE)
    os.environ.setdefault(_WORKSPACE, ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=warns)
        torch.backends.cudnn.benchmark = tunes
        if workspace is None:
            os.environ.pop(_WORKSPACE, None)
