"""The perturbations ε: standard normal noise that any machine can rebuild from one number."""

import zlib

import numpy as np
from numpy.typing import NDArray

from simmaster.finite_differences.keys import FiniteDifferencesConfig

_OUR_STREAM = (1 << 32) + 2  # No environment or policy has this number, so none shares these seeds.


class Noise:
    """Noise vectors of length `size`, indexed by an integer below `keys`: a generator's seed, or a table offset."""

    def __init__(self, settings: FiniteDifferencesConfig, seed: int, size: int) -> None:
        self._size, self._table, self.keys = size, None, 1 << 62
        if settings.noise == "table":  # Salimans et al. 2017
            self.keys = settings.noise_table_size
            rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[_OUR_STREAM]))
            self._table = rng.standard_normal(self.keys + size, np.float32)

    def checksum(self) -> int:
        """Return a checksum to compare between machines, since NumPy's noise may change with its version."""
        return zlib.crc32(self[self.keys - 1].data)

    def __getitem__(self, key: int) -> NDArray[np.float32]:
        """Return the noise vector with this key. It must not be written to."""
        if self._table is not None:
            return self._table[key : key + self._size]
        return np.random.default_rng(key).standard_normal(self._size, np.float32)
