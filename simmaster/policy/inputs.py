"""`Inputs`: preprocessing each part of an observation for the network, by one-hot encoding, scaling or normalising."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn

from simmaster.config.schema import PolicyConfig
from simmaster.policy.choices import image_of, is_picture, keeps_raw_values, normalizes
from simmaster.policy.images import Image
from simmaster.policy.networks import takes_bytes
from simmaster.policy.normalizers import AddUp, Floor, Moments, Normalizer, rounding_floor
from simmaster.policy.tensors import Tensors
from simmaster.spaces.leaves import Choices, Leaf, choices, leaves
from simmaster.spaces.masks import MASK_KEY

_PIXEL_DEVIATION_FLOOR = 5 / 255  # Of the full range, so that a still background does not turn into noise.
_PIXEL_CLIP = 5.0
_IMAGES_FOR_STATISTICS = 128
_DEVIATIONS_IN_A_RANGE = 4
_NUMBER_FLOOR = partial(rounding_floor, 1e-13)  # The mean itself is no more exact than this.
_VERSION_1_NUMBER_FLOOR = 1e-8


class Encoding(NamedTuple):
    """What preprocessing does to each number of an array, for the kernels. See `kernels.plans.InputPlan`."""

    values: ArrayLike = 0
    centre: ArrayLike = 0.0
    scale: ArrayLike = 1.0
    clip: float = math.inf


class Inputs(nn.ModuleList):
    """Preprocesses each array of an observation. `shapes` maps each array's path to its shape afterwards."""

    def __init__(self, space: spaces.Space[Any], settings: PolicyConfig) -> None:
        parts = {leaf.path: _build(leaf, settings) for leaf in leaves(space)}
        super().__init__(parts.values())
        self._parts = parts
        self.shapes = {path: part.shape for path, part in parts.items()}

    def forward(self, observation: Tensors) -> Tensors:
        """Preprocess a batch into float32 tensors. Images stay uint8 for a CNN that scales them itself."""
        return {path: part(observation[path]) for path, part in self._parts.items() if path in observation}

    def observe(self, observation: Tensors, add_up: AddUp) -> None:
        for path, part in self._parts.items():
            part.observe(observation[path], add_up)

    @property
    def normalizers(self) -> list[Normalizer]:
        return [layer for layer in self.modules() if isinstance(layer, Normalizer)]

    def encoding(self, leaf: Leaf) -> Encoding:
        """Describe how one array of an observation is preprocessed, with the statistics as they are now."""
        return self._parts[leaf.path].encoding(leaf.dtype)


class _Input(nn.Module):
    shape: tuple[int, ...]

    def observe(self, observations: Tensor, add_up: AddUp) -> None:
        pass

    def encoding(self, dtype: np.dtype[Any]) -> Encoding:
        raise NotImplementedError


class _OneHot(_Input):
    offsets: Tensor

    def __init__(self, found: Choices) -> None:
        super().__init__()
        counts = found.count.ravel()
        self.shape, self._encoding = (int(counts.sum()),), Encoding(counts, found.start.ravel())
        offsets = np.cumsum(counts) - counts - found.start.ravel()
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        hot = torch.zeros(observations.shape[0], *self.shape, device=observations.device)
        return hot.scatter_(1, observations.long().reshape(-1, len(self.offsets)) + self.offsets, 1.0)

    def encoding(self, dtype: np.dtype[Any]) -> Encoding:
        return self._encoding


class _Numbers(_Input):
    def __init__(self, shape: tuple[int, ...], normalize: bool, settings: PolicyConfig) -> None:
        super().__init__()
        self.shape, self._clip = shape, settings.observation_clip_range
        floor: Floor = _VERSION_1_NUMBER_FLOOR if settings.encoding_version == 1 else _NUMBER_FLOOR
        self.normalizer = Normalizer(shape, floor) if normalize else None

    def forward(self, observations: Tensor) -> Tensor:
        if self.normalizer is None:
            return observations.to(torch.float32, copy=True)  # A user's network may work in place.
        scores: Tensor = self.normalizer(observations)
        return scores.clamp_(-self._clip, self._clip)

    def observe(self, observations: Tensor, add_up: AddUp) -> None:
        if self.normalizer is not None:
            self.normalizer.update(observations, add_up)

    def encoding(self, dtype: np.dtype[Any]) -> Encoding:
        return Encoding(0, *self.normalizer.centre_and_scale(dtype), self._clip) if self.normalizer else Encoding()


class _Pixels(_Input):
    """Normalises an image, or scales its space's range to 1. A CNN that `takes_bytes` does the scaling itself."""

    def __init__(self, space: spaces.Box, image: Image, normalize: bool, settings: PolicyConfig) -> None:
        super().__init__()
        self.shape = space.shape
        extent = float(space.high.max()) - float(space.low.min())
        self._extent = extent if 0 < extent < 2**16 else 1.0
        self._keeps_bytes = takes_bytes(settings.network, image) and extent == 255
        is_bytes = space.dtype == np.uint8
        floor: Floor
        if settings.encoding_version == 1:
            floor = (_PIXEL_DEVIATION_FLOOR * (self._extent if is_bytes else min(self._extent, 1))) ** 2
        elif is_bytes or (is_picture(image) and math.isfinite(extent)):
            floor = partial(_pixel_floor, image, self._extent if is_bytes else None)
        else:  # Each number of a small or unbounded grid may have units of its own.
            floor = _NUMBER_FLOOR
        self.normalizer = Normalizer(space.shape, floor, 1 / self._extent) if normalize else None

    def forward(self, observations: Tensor) -> Tensor:
        if self.normalizer is None:
            if self._keeps_bytes and observations.dtype == torch.uint8:
                return observations
            return observations.to(torch.float32, copy=True).mul_(1 / self._extent)
        scores: Tensor = self.normalizer(observations)
        return scores.clamp_(-_PIXEL_CLIP, _PIXEL_CLIP)

    def observe(self, observations: Tensor, add_up: AddUp) -> None:
        """Add a sample of the images to the statistics. The whole batch would cost as much as acting."""
        if self.normalizer is not None:
            stride = max(1, len(observations) // _IMAGES_FOR_STATISTICS) | 1  # Odd, to fall on every client.
            self.normalizer.update(observations[::stride], add_up)

    def encoding(self, dtype: np.dtype[Any]) -> Encoding:
        if self.normalizer is None:
            return Encoding(scale=1 / self._extent)
        return Encoding(0, *self.normalizer.centre_and_scale(dtype), _PIXEL_CLIP)


def _pixel_floor(image: Image, byte_range: float | None, moments: Moments) -> Tensor:
    """Return each channel's variance floor, based on its most variable pixel, since the bounds may be loose."""
    peak = moments.variance.amax((image.height_axis, image.height_axis + 1), keepdim=True)
    if byte_range is not None:
        return peak.clamp(max=(_PIXEL_DEVIATION_FLOOR * byte_range) ** 2)
    return (_PIXEL_DEVIATION_FLOOR * _DEVIATIONS_IN_A_RANGE) ** 2 * peak + _NUMBER_FLOOR(moments)


def _build(leaf: Leaf, settings: PolicyConfig) -> _Input:
    if isinstance(leaf.space, spaces.MultiBinary) or (leaf.keys[:1] == (MASK_KEY,) and choices(leaf.space) is None):
        return _Numbers(leaf.shape, False, settings)
    if (found := choices(leaf.space)) is not None:
        return _OneHot(found)
    assert isinstance(leaf.space, spaces.Box)
    normalize, image = normalizes(settings, leaf.space), image_of(leaf.space, settings)
    if image is None or keeps_raw_values(settings) or (leaf.dtype != np.uint8 and settings.network == "mlp"):
        return _Numbers(leaf.shape, normalize, settings)
    return _Pixels(leaf.space, image, normalize, settings)
