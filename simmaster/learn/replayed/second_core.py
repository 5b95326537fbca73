"""`SecondCore`: a thread that takes half of a fused update's tasks."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from simmaster.learn.threads import prepare_thread

_Result = TypeVar("_Result")


class SecondCore:
    """Runs tasks side by side with its caller. The caller must close it.

    The two threads are pinned to different halves of the process's cores. In a virtual machine, Linux would otherwise
    wake each on the other's core, so that they took turns.
    """

    def __init__(self) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._thread = ThreadPoolExecutor(1, "simmaster-second-core", self._prepare)

    @contextmanager
    def kept_apart(self) -> Iterator[None]:
        """Keep the calling thread off the second thread's cores, inside the block."""
        os.sched_setaffinity(0, self._cores[::2])
        try:
            yield
        finally:
            os.sched_setaffinity(0, self._cores)

    def side_by_side(self, tasks: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """Run the tasks, the later half of them on the second thread, and return their results."""
        half = (len(tasks) + 1) // 2
        theirs = [self._thread.submit(task) for task in tasks[half:]]
        return [*(task() for task in tasks[:half]), *(each.result() for each in theirs)]

    def close(self) -> None:
        self._thread.shutdown()

    def _prepare(self) -> None:
        prepare_thread()
        np.seterr(all="ignore")  # The caller finds what is not finite.
        os.sched_setaffinity(0, self._cores[1::2] or self._cores)
