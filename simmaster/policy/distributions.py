"""Action distributions: a categorical or Gaussian head for each part of an action, and `Heads`, which joins them.

Sampling is a pure function of noise that the caller draws, and zero noise gives the greedy action.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.policy.networks import orthogonal
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import Choices, choices, leaves

_ILLEGAL_LOGIT = -1e9  # Finite, so that 0 × log 0 is 0.
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_LARGEST_EXACT = 2.0**53
_NEAR_FLOAT32_LIMIT = 1e38  # A float64 space often borrows this limit too.
_VERSION_1_WIDEST_RANGE = 1e6


class Head(nn.Module, ABC):
    """The distribution over one unnested part of an action, given features of shape [rows, features]."""

    noise_size: int
    mask_size = 0

    @abstractmethod
    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        """Draw the randomness for `sample`."""

    @abstractmethod
    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return sampled actions and their log-probabilities."""

    @abstractmethod
    def score(self, features: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions' log-probabilities, and the distributions' entropies."""

    @abstractmethod
    def describe(self, features: Tensor) -> Tensor:
        """Return each row's distribution parameters: probabilities, or means followed by standard deviations."""

    @abstractmethod
    def decode(self, action: Tensor) -> Tensor:
        """Convert sampled actions to values in the action space, ready to be cast to its dtype."""


class CategoricalHead(Head):
    """Independent choices with a logit for each value, for a Discrete, MultiDiscrete or MultiBinary space.

    Samples are indices from 0, in the space's shape. Illegal actions add nothing to the entropy.
    """

    start: Tensor
    columns: Tensor
    padding: Tensor

    def __init__(self, features: int, choices: Choices) -> None:
        super().__init__()
        counts = choices.count.reshape(-1, 1)
        values = np.arange(counts.max())
        self.choices, self._shape, self._grid = choices, choices.count.shape, (len(counts), len(values))
        self._ragged = bool((counts < len(values)).any())
        self.mask_size, self.noise_size = int(counts.sum()), math.prod(self._grid)
        self.logits = orthogonal(nn.Linear(features, self.mask_size), gain=0.01)
        # Choices with fewer values are padded with illegal ones, so that all are handled at once.
        columns = np.where(values < counts, counts.cumsum(0) - counts + values, 0).ravel()
        for name, array in {"start": choices.start, "columns": columns, "padding": (values >= counts).ravel()}.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        """Draw Gumbel noise, with which the largest noisy logit is a sample."""
        return rng.gumbel(size=(rows, self.noise_size)).astype(np.float32)

    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs(features, mask)
        index = (log_probs + noise.reshape(log_probs.shape)).argmax(2, keepdim=True)
        return index.reshape(-1, *self._shape), log_probs.gather(2, index).sum((1, 2))

    def score(self, features: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._log_probs(features, mask)
        chosen = log_probs.gather(2, action.reshape(len(action), -1, 1))
        return chosen.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def describe(self, features: Tensor) -> Tensor:
        return self._log_probs(features, None).exp().flatten(1)

    def decode(self, action: Tensor) -> Tensor:
        return action + self.start

    def _log_probs(self, features: Tensor, mask: Tensor | None) -> Tensor:  # [rows, choice, value]
        logits: Tensor = self.logits(features)
        if mask is not None:
            logits = logits.masked_fill(~mask, _ILLEGAL_LOGIT)
        if self._ragged:
            logits = logits.index_select(1, self.columns).masked_fill(self.padding, _ILLEGAL_LOGIT)
        return logits.reshape(-1, *self._grid).log_softmax(2)


class GaussianHead(Head):
    """Independent Gaussians for a Box, whose deviations do not depend on the state.

    Samples are flat rows, in which −1 to 1 spans each bounded dimension. Probabilities are of the unclipped sample.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, features: int, space: spaces.Box, encoding_version: int) -> None:
        super().__init__()
        self.shape, self.whole_numbers = space.shape, np.dtype(space.dtype).kind != "f"
        self.noise_size = math.prod(space.shape)
        self.mean = orthogonal(nn.Linear(features, self.noise_size), gain=0.01)
        self.log_std = nn.Parameter(torch.zeros(self.noise_size))
        low, high = (torch.from_numpy(bound.astype(np.float64).flatten()) for bound in (space.low, space.high))
        bounded = torch.maximum(low.abs(), high.abs()) < _stand_in_for_infinity(np.dtype(space.dtype))
        if self.whole_numbers:  # Past this, float64 would round a bound out of its dtype.
            low, high = low.clamp(min=-_LARGEST_EXACT), high.clamp(max=_LARGEST_EXACT)
        if encoding_version == 1:
            bounded = high - low <= _VERSION_1_WIDEST_RANGE
        centre = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded, (high - low) / 2, 1.0)
        for name, tensor in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, tensor, persistent=False)

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        return rng.standard_normal((rows, self.noise_size), np.float32)

    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        return torch.addcmul(self.mean(features), self.log_std.exp(), noise), self._log_density(noise)

    def score(self, features: Tensor, mask: Tensor | None, action: Tensor) -> tuple[Tensor, Tensor]:
        log_prob = self._log_density((action - self.mean(features)) / self.log_std.exp())
        return log_prob, (self.log_std + 0.5 + _LOG_SQRT_TAU).sum().expand_as(log_prob)

    def describe(self, features: Tensor) -> Tensor:
        mean = self.mean(features)
        return torch.cat([mean, self.log_std.exp().expand_as(mean)], 1)

    def decode(self, action: Tensor) -> Tensor:
        """Scale and clip samples in float64, where every dtype's bounds are exact."""
        values = torch.addcmul(self.centre, self.radius, action.double()).clamp_(self.low, self.high)
        return (values.round_() if self.whole_numbers else values).reshape(-1, *self.shape)

    def _log_density(self, deviations: Tensor) -> Tensor:
        return -(0.5 * deviations.square() + (self.log_std + _LOG_SQRT_TAU)).sum(1)


def _stand_in_for_infinity(dtype: np.dtype[Any]) -> float:
    """Return the size from which a Box's bound counts as infinite. 8-bit and 16-bit integers have no such size."""
    if dtype.kind == "f":
        return min(0.99 * float(np.finfo(dtype).max), _NEAR_FLOAT32_LIMIT)
    return 0.99 * float(np.iinfo(dtype).max) if dtype.itemsize > 2 else math.inf


class Heads(nn.ModuleList):
    """One `Head` for each part of an action, with the same methods. Their masks and noise are concatenated."""

    def __init__(self, features: int, space: spaces.Space[Any], encoding_version: int = 2) -> None:
        parts = {leaf.path: _build(features, leaf.space, encoding_version) for leaf in leaves(space)}
        super().__init__(parts.values())
        self._parts = parts
        self.noise_size = sum(head.noise_size for head in parts.values())

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        return np.concatenate([head.noise(rng, rows) for head in self._parts.values()], axis=1)

    def sample(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensors, Tensor]:
        sizes = [head.noise_size for head in self._parts.values()]
        noises = torch.split(noise, sizes, 1) if len(sizes) > 1 else [noise]
        samples = {
            path: head.sample(features, flags, part)
            for (path, head, flags), part in zip(self._each(mask), noises, strict=True)
        }
        return {path: action for path, (action, _) in samples.items()}, _total([p for _, p in samples.values()])

    def score(self, features: Tensor, mask: Tensor | None, action: Tensors) -> tuple[Tensor, Tensor]:
        scores = [head.score(features, flags, action[path]) for path, head, flags in self._each(mask)]
        return _total([log_prob for log_prob, _ in scores]), _total([entropy for _, entropy in scores])

    def describe(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return two tensors: all the categorical probabilities, and all the Gaussian means and deviations."""
        choices, gaussians = (
            torch.cat([features[:, :0], *(head.describe(features) for head in self if isinstance(head, kind))], 1)
            for kind in (CategoricalHead, GaussianHead)
        )
        return choices, gaussians

    def decode(self, action: Tensors) -> Tensors:
        return {path: head.decode(action[path]) for path, head in self._parts.items()}

    def _each(self, mask: Tensor | None) -> Iterator[tuple[str, Head, Tensor | None]]:
        start = 0
        for path, head in self._parts.items():
            yield path, head, None if mask is None else mask[:, start : start + head.mask_size]
            start += head.mask_size


def is_continuous(space: spaces.Space[Any]) -> bool:
    """Return whether an action space has no discrete part."""
    return all(choices(leaf.space) is None for leaf in leaves(space))


def _build(features: int, space: spaces.Space[Any], encoding_version: int) -> Head:
    if (found := choices(space)) is not None:
        return CategoricalHead(features, found)
    assert isinstance(space, spaces.Box)
    return GaussianHead(features, space, encoding_version)


def _total(terms: list[Tensor]) -> Tensor:
    return reduce(torch.add, terms)
