"""Setting torch's thread count, CUDA streams, seeds and determinism for a run, and restoring them afterwards."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import torch

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


class _Saved(NamedTuple):
    threads: int
    cpu_generator: torch.Tensor
    gpu_generators: list[torch.Tensor]


_lock = threading.Lock()
_saved: list[_Saved] = []  # One for each run under way.
_repeatable: list[ExitStack] = []  # One for each block of `repeatable_on_gpu` under way. The first restores.


def prepare_thread() -> None:
    """Make the calling thread compute on one core, and round denormals, which are very slow, to zero."""
    torch.get_num_threads()  # A thread's first call takes the latest setting of any thread. Get that over with.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def take_own_stream(device: torch.device, urgent: bool = False) -> None:
    """On a GPU, give the calling thread a stream, so that acting does not queue behind learning."""
    if device.type == "cuda":
        stream = torch.cuda.Stream(device, priority=-int(urgent))  # type: ignore[no-untyped-call]
        stream.wait_stream(torch.cuda.default_stream(device))  # The user's set-up may have queued work on that one.
        torch.cuda.set_stream(stream)


def wait_for_stream(device: torch.device) -> None:
    """On a GPU, wait for all that the calling thread has queued, so that other threads may use the results."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def torch_for_run(seed: int) -> Iterator[None]:
    """Limit torch to one thread and seed its CPU and GPU generators inside the block; restore both on exit.

    Both are process-wide: the generators are shared, and any thread's count is also the default for new threads.
    """
    with _lock:
        if _saved:  # Seeding again, for an evaluation in a callback, would make the run's draws start again.
            before = _saved[0]
        else:
            before = _Saved(torch.get_num_threads(), torch.get_rng_state(), _gpu_generators())
            torch.default_generator.manual_seed(seed % 2**63)
            if before.gpu_generators:
                torch.cuda.manual_seed_all(seed % 2**63)
        _saved.append(before)
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            _saved.pop()
            torch.set_num_threads(before.threads)
            if not _saved:
                torch.set_rng_state(before.cpu_generator)
                torch.cuda.set_rng_state_all(before.gpu_generators)


@contextmanager
def repeatable_on_gpu() -> Iterator[None]:
    """Use deterministic CUDA kernels inside the block. An operation that has none raises.

    The settings are the whole process's, so they are restored when the last of any overlapping blocks ends.
    """
    with _lock:
        settings = ExitStack()
        if not _repeatable:
            settings.enter_context(_deterministic_kernels())
        _repeatable.append(settings)
    try:
        yield
    finally:
        with _lock:
            _repeatable.pop().close()


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    enabled, warns = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    tunes, workspace = torch.backends.cudnn.benchmark, os.environ.get(_WORKSPACE)
    os.environ.setdefault(_WORKSPACE, ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warns)
        torch.backends.cudnn.benchmark = tunes
        if workspace is None:
            os.environ.pop(_WORKSPACE, None)


def _gpu_generators() -> list[torch.Tensor]:
    """Return each GPU's generator state. There are none where CUDA cannot start, as after a fork."""
    with suppress(RuntimeError, AssertionError):
        return torch.cuda.get_rng_state_all()
    return []
