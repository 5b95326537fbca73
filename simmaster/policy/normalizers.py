"""Running statistics that keep observations and returns near unit scale."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

AddUp = Callable[[Tensor], Tensor]
"""The sum of a tensor over the ranks."""

_FINER = (torch.float64, torch.int64, torch.int32)  # Than float32.


class Normalizer(nn.Module):
    """Standardises each number by the mean and variance of all that `update` has seen.

    `floor` is added to the variance. Until the first update, values are only multiplied by `scale`.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], floor: float, scale: float = 1.0) -> None:
        super().__init__()
        self._floor = floor
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(shape, dtype=torch.float64))
        # The same in the form that `forward` needs.
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.full(shape, scale))

    def forward(self, values: Tensor) -> Tensor:
        """Standard float32 scores, in a new tensor."""
        if values.dtype in _FINER:  # Centre first, or a large offset would swallow the detail.
            return (values.double() - self.mean).float().mul_(self.scale)
        return values.to(torch.float32, copy=True).sub_(self.shift).mul_(self.scale)

    def invert(self, scores: Tensor) -> Tensor:
        """The values that have these scores."""
        return torch.addcdiv(self.shift, scores, self.scale)

    @torch.no_grad()
    def update(self, values: Tensor, add_up: AddUp = lambda tensor: tensor) -> None:
        """Merge in [rows, *shape] more values, and those of any other ranks (Chan, Golub and LeVeque 1979)."""
        values = values.double()
        rows = add_up(values.new_full((), len(values)))
        mean = add_up(values.sum(0)) / rows
        variance = add_up((values - mean).square_().sum(0)) / rows
        share = rows / (self.count + rows)
        gap = mean - self.mean
        self.variance.copy_((1 - share) * self.variance + share * variance + share * (1 - share) * gap**2)
        self.mean.add_(share * gap)
        self.count.add_(rows)
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + self._floor).rsqrt())
