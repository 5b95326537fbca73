"""`Normalizer` and `Moments`: the running mean and variance that standardise observations and returns."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.policy.tensors import torch_dtype

AddUp = Callable[[Tensor], Tensor]
"""A function that sums a tensor over the ranks."""

_FINER_THAN_FLOAT32 = (torch.float64, torch.int64, torch.int32)
_NUMBERS_AT_ONCE = 1 << 20
_SETTLED = 1e15  # A count of rows that no run reaches.
_LEAST_VARIANCE = 1e-70  # Its inverse square root still fits in float32.


class Moments(NamedTuple):
    """The count, mean and variance of a set of rows, in float64."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    variance: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, values: Tensor, add_up: AddUp) -> "Moments":
        """Compute the moments of [rows, ...], in chunks to save RAM. `add_up` sums a tensor over the ranks."""
        pieces = torch.split(values, max(1, _NUMBERS_AT_ONCE // max(1, math.prod(values.shape[1:]))))
        rows = add_up(values.new_full((), len(values), dtype=torch.float64))
        mean = add_up(reduce(Tensor.add_, (piece.double().sum(0) for piece in pieces))) / rows
        squares = reduce(Tensor.add_, ((piece.double() - mean).square_().sum(0) for piece in pieces))
        return cls(rows, mean, add_up(squares) / rows)

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of both sets of rows together (Chan, Golub and LeVeque 1979)."""
        share, gap = other.count / (self.count + other.count), other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * gap**2
        return Moments(self.count + other.count, self.mean + share * gap, variance)


Floor = float | Callable[[Moments], Tensor]
"""What a `Normalizer` adds to each variance: a constant, or a function of the statistics so far."""


def rounding_floor(precision: float, moments: Moments) -> Tensor:
    """Return a variance floor that hides only differences below `precision` times the mean, whatever the units."""
    return (precision * moments.mean).square()


class Normalizer(nn.Module):
    """Standardises each number by the mean and variance of all that `update` has seen.

    `floor` is added to the variance. Until the first update, values are only multiplied by `scale`.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], floor: Floor, scale: float = 1.0) -> None:
        super().__init__()
        self._floor = floor
        self.is_frozen = False
        """Whether the statistics stay as they are once they have seen any rows."""
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(shape, dtype=torch.float64))
        # The statistics in the form that `forward` needs.
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.full(shape, scale))

    def forward(self, values: Tensor) -> Tensor:
        if values.dtype in _FINER_THAN_FLOAT32:  # Centre first, or a large offset would swallow the detail.
            return values.to(torch.float64, copy=True).sub_(self.mean).float().mul_(self.scale)
        return values.to(torch.float32, copy=True).sub_(self.shift).mul_(self.scale)

    def centre_and_scale(self, dtype: np.dtype[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return what `forward` subtracts from values of this dtype, and then multiplies them by, as flat arrays."""
        centre = self.mean if torch_dtype(dtype) in _FINER_THAN_FLOAT32 else self.shift
        return centre.numpy().ravel(), self.scale.numpy().ravel()

    def invert(self, scores: Tensor) -> Tensor:
        """Turn standardised scores back into values."""
        return torch.addcdiv(self.shift, scores, self.scale)

    def update(self, values: Tensor, add_up: AddUp = lambda tensor: tensor) -> None:
        """Update the statistics with `values`, [rows, *shape]. `add_up` sums a tensor over the ranks."""
        self.merge(Moments.of(values, add_up))

    @torch.no_grad()
    def settle(self) -> None:
        """Keep the present scaling for good, also in any run that loads these statistics.

        Weights that were fitted to one scaling outside RL have not been learning to follow its drift.
        """
        if not self.count:
            self.variance.copy_(self.scale.double() ** -2)
        self.count.fill_(_SETTLED)

    @torch.no_grad()
    def cover(self, largest: float, score: float) -> Tensor:
        """Scale, with no shift, so that the largest size given so far has this `score`. Return the scale's change.

        This takes the place of `merge`, and keeps that size's square in `variance`. The first size is no change.
        """
        before = self.scale.clone()
        self.variance.clamp_(min=largest**2)
        self.scale.copy_(score * self.variance.rsqrt())
        change = torch.where(self.count > 0, self.scale / before, 1)
        self.count.fill_(1)
        return change

    @torch.no_grad()
    def merge(self, more: Moments) -> None:
        """Add more rows to the statistics, given only their moments."""
        if self.count >= (1 if self.is_frozen else _SETTLED):
            return
        ours = Moments(self.count, self.mean, self.variance)
        for buffer, value in zip(ours, ours.merged(more), strict=True):
            buffer.copy_(value)
        self.shift.copy_(self.mean)
        floor = self._floor(ours) if callable(self._floor) else self._floor
        self.scale.copy_((self.variance + floor).clamp(min=_LEAST_VARIANCE).rsqrt())
