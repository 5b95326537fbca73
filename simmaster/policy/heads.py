"""Action heads: from features to a distribution, and from its samples to the environment's actions.

Sampling is a pure function of noise that the caller draws, and zero noise gives the greedy action.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.policy.networks import orthogonal
from simmaster.policy.tensors import Tensors
from simmaster.wire.layout import ROOT

_ILLEGAL_LOGIT = -1e9  # Finite, so that 0 × log 0 is 0.
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_WIDEST_SCALED_RANGE = 1e6  # Wider bounds stand in for infinity.


class Head(nn.Module, ABC):
    """The distribution over one action space. Features are [rows, features]."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        """The randomness for `sample`."""

    @abstractmethod
    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensors, Tensor]:
        """Actions and their log-probabilities."""

    @abstractmethod
    def score(self, features: Tensor, mask: Tensor | None, action: Tensors) -> tuple[Tensor, Tensor]:
        """The actions' log-probabilities, and the distributions' entropies."""

    @abstractmethod
    def decode(self, action: Tensors) -> Tensors:
        """Sampled actions as members of the space, exactly representable in its dtype or rounding into it."""


class CategoricalHead(Head):
    """For a Discrete space."""

    def __init__(self, features: int, space: spaces.Discrete[Any]) -> None:
        super().__init__()
        self.logits = orthogonal(nn.Linear(features, int(space.n)), gain=0.01)
        self._start = int(space.start)

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        """Gumbel noise: the largest noisy logit is a sample."""
        return rng.gumbel(size=(rows, self.logits.out_features)).astype(np.float32)

    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensors, Tensor]:
        """Indices from 0."""
        log_probs = self._log_probs(features, mask)
        index = (log_probs + noise).argmax(1, keepdim=True)
        return {ROOT: index.squeeze(1)}, log_probs.gather(1, index).squeeze(1)

    def score(self, features: Tensor, mask: Tensor | None, action: Tensors) -> tuple[Tensor, Tensor]:
        """Illegal actions add nothing to the entropy."""
        log_probs = self._log_probs(features, mask)
        return log_probs.gather(1, action[ROOT].unsqueeze(1)).squeeze(1), -(log_probs.exp() * log_probs).sum(1)

    def decode(self, action: Tensors) -> Tensors:
        """Count from the space's `start`."""
        return {ROOT: action[ROOT] + self._start} if self._start else action

    def _log_probs(self, features: Tensor, mask: Tensor | None) -> Tensor:
        logits: Tensor = self.logits(features)
        return (logits if mask is None else logits.masked_fill(~mask, _ILLEGAL_LOGIT)).log_softmax(1)


class GaussianHead(Head):
    """For a Box: independent Gaussians whose deviations do not depend on the state.

    Samples of −1 to 1 span each bounded dimension. Probabilities are those of the unclipped sample.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, features: int, space: spaces.Box) -> None:
        super().__init__()
        self._shape, self._whole_numbers = space.shape, np.dtype(space.dtype).kind != "f"
        self.mean = orthogonal(nn.Linear(features, math.prod(space.shape)), gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(self.mean.out_features))
        low, high = (torch.from_numpy(bound.astype(np.float64).flatten()) for bound in (space.low, space.high))
        bounded = high - low <= _WIDEST_SCALED_RANGE
        centre = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded, (high - low) / 2, 1.0)
        for name, tensor in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, tensor, persistent=False)

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        """Standard normal noise."""
        return rng.standard_normal((rows, self.mean.out_features), np.float32)

    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensors, Tensor]:
        """Flat rows, unclipped."""
        return {ROOT: torch.addcmul(self.mean(features), self.log_std.exp(), noise)}, self._log_density(noise)

    def score(self, features: Tensor, mask: Tensor | None, action: Tensors) -> tuple[Tensor, Tensor]:
        """The entropy is the same in every row."""
        log_prob = self._log_density((action[ROOT] - self.mean(features)) / self.log_std.exp())
        return log_prob, (self.log_std + 0.5 + _LOG_SQRT_TAU).sum().expand_as(log_prob)

    def decode(self, action: Tensors) -> Tensors:
        """Scale and clip in float64, where every dtype's bounds are exact."""
        values = torch.addcmul(self.centre, self.radius, action[ROOT].double()).clamp_(self.low, self.high)
        return {ROOT: (values.round_() if self._whole_numbers else values).reshape(len(values), *self._shape)}

    def _log_density(self, deviations: Tensor) -> Tensor:
        return -(0.5 * deviations.square() + (self.log_std + _LOG_SQRT_TAU)).sum(1)


def build_head(features: int, space: spaces.Space[Any]) -> Head:
    """The head for an action space."""
    if isinstance(space, spaces.Discrete):
        return CategoricalHead(features, space)
    assert isinstance(space, spaces.Box)
    return GaussianHead(features, space)


def is_continuous(space: spaces.Space[Any]) -> bool:
    """Whether an action space gets a Gaussian."""
    return isinstance(space, spaces.Box)
