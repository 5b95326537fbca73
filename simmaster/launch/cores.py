"""Keeping a run to some of the machine's cores, as `run.cores` asks."""

import errno
import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from simmaster.errors import ConfigError
from simmaster.launch.limits import counting_cores
from simmaster.launch.ranks import Rank


@contextmanager
def kept_to_cores(count: int | Literal["auto"]) -> Iterator[None]:
    """Keep this thread, and the threads and processes that it starts, to the `count` cores that fewest runs have.

    macOS keeps no thread to a core. There the run only sizes its threads and processes for that many.
    """
    if count == "auto":
        yield
        return
    if Rank.from_environment().of > 1:
        raise ConfigError("run.cores cannot be used with several ranks. Start torchrun under taskset.")
    if not (hasattr(os, "sched_getaffinity") and hasattr(os, "sched_setaffinity")):
        with counting_cores(count):
            yield
        return
    allowed = os.sched_getaffinity(0)
    with ExitStack() as claims:
        os.sched_setaffinity(0, list(itertools.islice(_claim(allowed, claims), count)))
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)


def _claim(cores: set[int], claims: ExitStack) -> Iterator[int]:
    """Claim and yield each core once: first those that no run has, then those that one has, and so on.

    A claim is a bound name in Linux's abstract socket namespace, which all users share and which dies with its holder.
    """
    left = sorted(cores)
    for sharers in itertools.count():
        for core in list(left):
            claim = claims.enter_context(socket.socket(socket.AF_UNIX))
            try:
                claim.bind(f"\0simmaster-core-{core}-{sharers}")
            except OSError as error:
                claim.close()
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                left.remove(core)
                yield core
        if not left:
            return
