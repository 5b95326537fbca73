"""The global generators, which many environments draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(seed: int, stream: int) -> None:
    """Seed `random` and `np.random`. Stream 0 is for a constructor, and 1 for play."""
    np.random.seed([seed, stream])  # noqa: NPY002
    random.seed(2 * seed + stream)


@contextmanager
def global_generators_kept() -> Iterator[None]:
    """For environments in the caller's own process, whose generators are not ours to change."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
