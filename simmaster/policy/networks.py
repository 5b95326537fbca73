"""The built-in architectures, as torch modules: the MLP, the Nature CNN, a smaller CNN and IMPALA's ResNet."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from simmaster.policy.cpu.repeats import convolve_once
from simmaster.policy.images import ForConvolution, Image, as_floats
from simmaster.policy.layers import has_hooks

_Layer = TypeVar("_Layer", nn.Linear, nn.Conv2d)

# (filters, kernel, stride) for each convolution.
_CONVOLUTIONS = {
    "quick_cnn": [(32, 6, 3), (32, 3, 2)],
    "nature_cnn": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],  # Mnih et al. 2015
}
_RESNET_FILTERS = (16, 32, 32)  # Espeholt et al. 2018
FEATURES = {"quick_cnn": 256, "nature_cnn": 512, "impala_resnet": 256}
"""The usual width of each CNN's dense layer."""
_UNSUITABLE = ("GLU", "LogSoftmax", "MultiheadAttention", "Softmax", "Softmax2d", "Softmin", "Threshold")
ACTIVATIONS: dict[str, type[nn.Module]] = {
    name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__ if name not in _UNSUITABLE
}
"""Torch's activations that apply to each number alone and need no argument, by lower-case name."""
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_DENSE_AS_CONVOLUTION = torch.backends.cpu.get_cpu_capability() == "AVX512" and not _IS_INTEL


def orthogonal(layer: _Layer, gain: float = math.sqrt(2)) -> _Layer:
    """Initialise a layer with orthogonal weights and zero bias (Saxe et al. 2014), and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, hidden: Sequence[int], activation: str, layer_norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden:
        layers += [orthogonal(nn.Linear(inputs, size)), *_after_dense(size, activation, layer_norm)]
        inputs = size
    return nn.Sequential(*layers)


def _after_dense(size: int, activation: str, layer_norm: bool) -> list[nn.Module]:
    return [nn.LayerNorm(size), ACTIVATIONS[activation]()] if layer_norm else [ACTIVATIONS[activation]()]


def smallest_side(name: str) -> int:
    """Return the least height and width of an image that the named CNN can take."""
    side = 1
    for _, kernel, stride in reversed(_CONVOLUTIONS.get(name, [])):
        side = (side - 1) * stride + kernel
    return side


def takes_bytes(name: object, image: Image) -> bool:
    """Return whether the named CNN takes this image as uint8, and scales it itself after skipping repeated windows."""
    return name in list(_CONVOLUTIONS) and image.side >= smallest_side(str(name))


def cnn(name: str, image: Image, features: int, activation: str = "relu", layer_norm: bool = False) -> nn.Sequential:
    """Build the named CNN, which maps a batch of images in their space's own layout to [rows, features]."""
    layers: list[nn.Module] = [ForConvolution(image)]
    channels, size, activate = image.channels, [image.height, image.width], ACTIVATIONS[activation]
    if name == "impala_resnet":
        for filters in _RESNET_FILTERS:
            layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
            layers += [_Residual(filters, activate), _Residual(filters, activate)]
            channels, size = filters, [(side + 1) // 2 for side in size]
        layers.append(activate())
    else:
        for filters, kernel, stride in _CONVOLUTIONS[name]:
            layers += [orthogonal(nn.Conv2d(channels, filters, kernel, stride)), activate()]
            channels, size = filters, [(side - kernel) // stride + 1 for side in size]
    layers += [
        orthogonal(Dense(channels, features, (size[0], size[1]))),
        *_after_dense(features, activation, layer_norm),
    ]
    kind = PlainCNN if name in _CONVOLUTIONS and activation == "relu" and not layer_norm else _CNN
    return kind(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


class _CNN(nn.Sequential):
    """`ForConvolution`, and then any layers, which get bytes scaled to floats."""

    def forward(self, input: Tensor) -> Tensor:
        arrange, *layers = self
        maps = as_floats(arrange(input))
        for layer in layers:
            maps = layer(maps)
        return maps


class PlainCNN(_CNN):
    """A CNN of `ForConvolution`, and then only convolutions and a `Dense`, each with a ReLU.

    Its fast path skips layers and overwrites their outputs, so it calls each layer in turn if any has a hook.
    """

    @property
    def weighted(self) -> list[nn.Conv2d]:
        return [layer for layer in self if isinstance(layer, nn.Conv2d)]

    def begin(self, pixels: Tensor) -> tuple[Tensor, int]:
        """Run `convolve_once` on the pixels. Return the feature maps and the number of convolutions applied."""
        return convolve_once(self[0](pixels), self.weighted[:-1])

    def forward(self, input: Tensor) -> Tensor:
        if has_hooks(self):
            return super().forward(input)
        maps, done = self.begin(input)
        *_, dense, activate = self
        for convolution in self.weighted[done:-1]:
            maps = convolution(maps).relu_()
        features: Tensor = activate(dense(maps))
        return features


class Dense(nn.Conv2d):
    """A dense layer on a feature map, stored as a convolution whose kernel covers the map.

    With AVX-512 on AMD processors it runs as a oneDNN convolution, twice as fast there as MKL's matrix product.
    Elsewhere the product is faster: 1.6 times on Intel's, and six times with only AVX2. Neither way copies a
    channels-last map.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and _DENSE_AS_CONVOLUTION:
            return super().forward(input).flatten(1)
        return functional.linear(flatten_channels_last(input), flatten_channels_last(self.weight), self.bias)


def flatten_channels_last(tensor: Tensor) -> Tensor:
    """Flatten each row of [channels, height, width] in channels-last order, which is how it is stored."""
    return tensor.permute(0, 2, 3, 1).flatten(1)


class _Residual(nn.Sequential):
    """A residual block, with torch's small default initialisation: orthogonal weights would double the variance."""

    def __init__(self, filters: int, activation: type[nn.Module]) -> None:
        first, second = (nn.Conv2d(filters, filters, 3, padding=1) for _ in range(2))
        super().__init__(activation(), first, activation(), second)

    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return input + change
