"""Faster acting on the CPU, with CNN weights that are packed for oneDNN once after each update.

A plain call has oneDNN rearrange its weights each time, which for a few rows is a fifth of the work. These are the
operators that torch's compiler emits for frozen weights. Called directly, they need no compiler.
A CNN that has a hook runs unpacked, so that the hook is called.
"""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from simmaster.policy.layers import has_hooks
from simmaster.policy.networks import Dense, PlainCNN, flatten_channels_last
from simmaster.policy.policy import Policy

_USUAL_ROWS = 16  # Only a hint for the layout.
_OPERATORS, _RELU = torch.ops.mkldnn, ("relu", (), "")


class Packed:
    """Builds `self.policy`: the given policy's tensors, but with prepacked CNNs. Call `refresh` when they change."""

    def __init__(self, policy: Policy) -> None:
        usable = policy.device.type == "cpu" and hasattr(_OPERATORS, "_convolution_pointwise")
        dtype = torch.bfloat16 if policy.bf16 else torch.float32
        found = [each for each in policy.modules() if usable and isinstance(each, PlainCNN)]
        self._cnns = {id(cnn): _PackedCNN(cnn, dtype) for cnn in found}
        shared = {id(tensor): tensor for tensor in (*policy.parameters(), *policy.buffers())}
        self.policy = copy.deepcopy(policy, {**shared, **self._cnns}) if found else policy

    def refresh(self) -> None:
        """Drop the packed weights. They are packed again when next used."""
        for cnn in self._cnns.values():
            cnn.weights.clear()


class _PackedCNN(nn.Module):
    def __init__(self, cnn: PlainCNN, dtype: torch.dtype) -> None:
        super().__init__()
        self.weights: dict[int, tuple[Tensor, Tensor]] = {}
        self._cnn, self._layers, self._dtype = cnn, cnn.weighted, dtype
        self._skipped = list(cnn.modules())

    def forward(self, pixels: Tensor) -> Tensor:
        if has_hooks(self._skipped):
            return cast(Tensor, self._cnn(pixels))
        maps, done = self._cnn.begin(pixels)
        maps = maps.to(self._dtype)
        for index, layer in enumerate(self._layers[done:-1], done):
            weights, geometry = self._packed(index, maps), _geometry(layer)
            maps = _OPERATORS._convolution_pointwise.default(maps, *weights, *geometry, *_RELU)
        weights = self._packed(len(self._layers) - 1, maps)
        features: Tensor = _OPERATORS._linear_pointwise.default(flatten_channels_last(maps), *weights, *_RELU)
        return features

    def _packed(self, index: int, maps: Tensor) -> tuple[Tensor, Tensor]:
        if index not in self.weights:
            layer = self._layers[index]
            assert layer.bias is not None
            weight = layer.weight.to(self._dtype)
            if isinstance(layer, Dense):
                weight = _OPERATORS._reorder_linear_weight(flatten_channels_last(weight), _USUAL_ROWS)
            else:
                shape = [_USUAL_ROWS, *maps.shape[1:]]
                weight = _OPERATORS._reorder_convolution_weight(weight, *_geometry(layer), shape)
            self.weights[index] = weight, layer.bias.to(self._dtype)
        return self.weights[index]


def _geometry(layer: nn.Conv2d) -> tuple[object, ...]:
    return layer.padding, layer.stride, layer.dilation, layer.groups
