"""Seeding and restoring the global random generators."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import Space

from simmaster.spaces.leaves import leaves


def seed_globals(seed: int, stream: int) -> None:
    """Seed `random` and `np.random`. `stream` is 0 before building an environment, and 1 before resetting it."""
    np.random.seed([seed, stream])  # noqa: NPY002
    random.seed(2 * seed + stream)


def global_state() -> object:
    """Return a value that changes whenever `random` or `np.random` is drawn from."""
    return random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002


@contextmanager
def global_generators_kept(*shared: Space[Any]) -> Iterator[None]:
    """Restore `random`, `np.random` and the generators of the `shared` spaces on exit."""
    spaces = [(part, part._np_random) for space in shared for part in (space, *(leaf.space for leaf in leaves(space)))]
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        for part, generator in spaces:  # Seeding a space gives it another generator, and leaves this one as it was.
            part._np_random = generator
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
