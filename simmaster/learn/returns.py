"""Estimators of return and advantage, as pure functions."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def gae(
    rewards: Floats, values: Floats, next_values: Floats, discounts: Floats, continues: NDArray[np.bool_], lam: float
) -> Floats:
    """Generalised advantage estimates (Schulman et al. 2016). All arrays are [time, segment].

    `discounts` is 0 where the episode terminated. A truncated step keeps its discount, so it
    bootstraps, but `continues` is false there, so the trace stops.
    """
    advantages = rewards + discounts * next_values - values  # δₜ
    decay = lam * discounts * continues
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]  # Aₜ = δₜ + γλAₜ₊₁
    return advantages
