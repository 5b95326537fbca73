"""`Heads`: the joint distribution over a possibly nested action, with an independent `Head` for each part."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.policy.distributions import CategoricalHead, GaussianHead, Head
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import choices, leaves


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
