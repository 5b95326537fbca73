"""`ActionLayout`: how a policy's samples, noise and masks are laid out, and how a sample becomes an action.

A discrete part's sample is an index from 0, in the space's shape. A Box's is a flat row of floats, in which −1 to 1
spans each bounded dimension.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from simmaster.policy.tensors import Tensors
from simmaster.spaces.layout import Arrays
from simmaster.spaces.leaves import Choices, Leaf, choices, leaves, nest, spell

_LARGEST_EXACT = 2.0**53
_NEAR_FLOAT32_LIMIT = 1e38  # A float64 space often borrows this limit too.
_VERSION_1_WIDEST_RANGE = 1e6
_LEAST_UNIFORM = 2.0**-24  # One less this is the last float32 below 1.


class ActionPart(nn.Module, ABC):
    """One unnested part of an action. It has no weights."""

    sample_shape: tuple[int, ...]
    sample_dtype: torch.dtype
    noise_size: int
    mask_size = 0

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.leaf, self.name = leaf, spell("action", leaf.keys)

    @abstractmethod
    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        """Draw the randomness for this part's samples, as [rows, `noise_size`]."""

    @abstractmethod
    def noise_like(self, like: Tensor) -> Tensor:
        """Draw the same kind of noise with torch, as an exported graph must."""

    @abstractmethod
    def decode(self, sample: Tensor) -> Tensor:
        """Convert samples to values in the action space, ready to be cast to its dtype."""

    @abstractmethod
    def encode(self, action: Tensor) -> Tensor:
        """Convert values in the action space to the samples that `decode` maps to them."""


class DiscretePart(ActionPart):
    """A Discrete, MultiDiscrete or MultiBinary. Its mask and its Gumbel noise have a column for each value."""

    start: Tensor

    def __init__(self, leaf: Leaf, found: Choices) -> None:
        super().__init__(leaf)
        self.choices, self.sample_shape, self.sample_dtype = found, leaf.shape, torch.int64
        self.mask_size = self.noise_size = int(found.count.sum())
        self.register_buffer("start", torch.from_numpy(found.start), persistent=False)

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        return rng.gumbel(size=(rows, self.noise_size)).astype(np.float32)

    def noise_like(self, like: Tensor) -> Tensor:
        return -(-torch.rand_like(like).clamp(_LEAST_UNIFORM, 1 - _LEAST_UNIFORM).log()).log()

    def decode(self, sample: Tensor) -> Tensor:
        return sample + self.start

    def encode(self, action: Tensor) -> Tensor:
        return action.long() - self.start


class BoxPart(ActionPart):
    """A Box of `size` numbers. Its noise is standard normal, a column for each unless a distribution needs more."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, leaf: Leaf, encoding_version: int) -> None:
        super().__init__(leaf)
        assert isinstance(leaf.space, spaces.Box)
        self.size = self.noise_size = math.prod(leaf.shape)
        self.sample_shape, self.sample_dtype, self.whole_numbers = (self.size,), torch.float32, leaf.dtype.kind != "f"
        low, high = (
            torch.from_numpy(bound.astype(np.float64).flatten()) for bound in (leaf.space.low, leaf.space.high)
        )
        bounded = torch.maximum(low.abs(), high.abs()) < _stand_in_for_infinity(leaf.dtype)
        if self.whole_numbers:  # Past this, float64 would round a bound out of its dtype.
            low, high = low.clamp(min=-_LARGEST_EXACT), high.clamp(max=_LARGEST_EXACT)
        if encoding_version == 1:
            bounded = high - low <= _VERSION_1_WIDEST_RANGE
        self.is_bounded = bool(bounded.all())
        centre = torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high))
        radius = torch.where(bounded, (high - low) / 2, 1.0)
        for name, tensor in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, tensor, persistent=False)

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        return rng.standard_normal((rows, self.noise_size), np.float32)

    def noise_like(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    def decode(self, sample: Tensor) -> Tensor:
        """Scale and clip samples in float64, where every dtype's bounds are exact."""
        values = torch.addcmul(self.centre, self.radius, sample.double()).clamp_(self.low, self.high)
        return (values.round_() if self.whole_numbers else values).reshape(-1, *self.leaf.shape)

    def encode(self, action: Tensor) -> Tensor:
        offsets = action.double().reshape(-1, self.size).clamp(self.low, self.high) - self.centre
        return (offsets / self.radius.where(self.radius > 0, 1)).float()


def _stand_in_for_infinity(dtype: np.dtype[Any]) -> float:
    """Return the size from which a Box's bound counts as infinite. 8-bit and 16-bit integers have no such size."""
    if dtype.kind == "f":
        return min(0.99 * float(np.finfo(dtype).max), _NEAR_FLOAT32_LIMIT)
    return 0.99 * float(np.iinfo(dtype).max) if dtype.itemsize > 2 else math.inf


class ActionLayout(nn.ModuleList):
    """The parts of an action space, by path. A flat row of noise, or a flat mask, has theirs side by side."""

    def __init__(self, space: spaces.Space[Any], encoding_version: int) -> None:
        parts: dict[str, ActionPart] = {}
        for leaf in leaves(space):
            found = choices(leaf.space)
            parts[leaf.path] = BoxPart(leaf, encoding_version) if found is None else DiscretePart(leaf, found)
        super().__init__(parts.values())
        self.by_path, self._space = parts, space

    @property
    def noise_size(self) -> int:
        return sum(part.noise_size for part in self.by_path.values())

    def noise(self, rng: np.random.Generator, rows: int) -> NDArray[np.float32]:
        return np.concatenate([part.noise(rng, rows) for part in self.by_path.values()], axis=1)

    def noise_like(self, like: Tensor) -> Tensor:
        pieces = zip(self.by_path.values(), self.split_noise(like), strict=True)
        return torch.cat([part.noise_like(piece) for part, piece in pieces], 1)

    def split_noise(self, noise: Tensor) -> Sequence[Tensor]:
        return torch.split(noise, [part.noise_size for part in self.by_path.values()], 1)

    def split_mask(self, mask: Tensor | None, like: Tensor) -> Sequence[Tensor]:
        """Return each part's flags, of which a Box has none. With no mask, all is legal in each row of `like`."""
        sizes = [part.mask_size for part in self.by_path.values()]
        return torch.split(
            like.new_ones(like.shape[0], sum(sizes), dtype=torch.bool) if mask is None else mask, sizes, 1
        )

    def nest(self, parts: Iterable[Any]) -> Any:
        """Arrange one value for each part in the action space's dicts and tuples."""
        return nest(self._space, iter(parts))

    def decode(self, sample: Tensors) -> Tensors:
        return {path: part.decode(sample[path]) for path, part in self.by_path.items()}

    def cast(self, decoded: Arrays) -> Arrays:
        """Give decoded actions their spaces' dtypes."""
        return {path: array.astype(self.by_path[path].leaf.dtype, copy=False) for path, array in decoded.items()}

    def encode(self, action: Tensors) -> Tensors:
        return {path: part.encode(action[path]) for path, part in self.by_path.items()}


def is_continuous(space: spaces.Space[Any]) -> bool:
    """Return whether an action space has no discrete part."""
    return all(choices(leaf.space) is None for leaf in leaves(space))


def is_discrete(space: spaces.Space[Any]) -> bool:
    """Return whether an action space has no Box."""
    return all(choices(leaf.space) is not None for leaf in leaves(space))
